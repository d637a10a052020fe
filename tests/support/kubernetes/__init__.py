"""A real Kubernetes cluster on this machine. Tests use `cluster.Cluster` and `images`."""
