"""What the parts of decamp in a Kubernetes cluster agree on."""
