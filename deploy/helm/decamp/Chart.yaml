apiVersion: v2
name: decamp
description: Saves a pod that is being taken away, and carries it on in the next one.
version: 0.1.0
appVersion: 0.1.0
# For scheduling gates, and a node affinity that can be narrowed while a pod is gated.
kubeVersion: ">=1.30.0-0"
