# Set `image.repository`, and `store.url` or `store.claim`. The rest has defaults.

image:
  # Your build of deploy/Containerfile. Rescued pods pull it too, for their init container.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, for decamp's own pods.
  pullSecrets: []

# Where checkpoints are kept. They are encrypted with the key in the Secret decamp-image-key.
store:
  # A bucket: s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX.
  url: ""
  # A Secret whose keys are the bucket's variables, such as AWS_ACCESS_KEY_ID.
  # For workload identity, set agent.serviceAccountAnnotations instead.
  secret: ""
  # Variables that are no secret, such as AWS_REGION.
  env: {}
  # In place of a bucket: a ReadWriteMany PersistentVolumeClaim in this namespace.
  claim: ""

rules:
  # A rule file, as text: --set-file rules.text=rules.yaml. The default rules apply after it.
  text: |
    version: 1
    rules: []
  # In place of the text: a ConfigMap of your own, with one or more .yaml keys.
  configMap: ""
  # A Secret that the engines mount at /rule-secrets, for a rule's url_file and token_file.
  secret: ""

# For all of decamp's pods but the agents. Keep them on nodes that are not reclaimed.
nodeSelector: {}
tolerations: []
# So that the pod that preempts a job does not also preempt what rescues it.
priorityClassName: system-cluster-critical
# A drain takes at most one of a part's replicas at a time. A cluster of one node gets no budgets.
disruptionBudgets: true

nats:
  # 1, or 3 on three different nodes. It cannot be changed after the install.
  replicas: 1
  # It must have wget, for the probe, as the alpine images do.
  image: docker.io/library/nats:2.15-alpine
  storage: 10Gi
  # By default, the cluster's.
  storageClass: ""
  resources:
    requests: {cpu: 200m, memory: 256Mi}

engine:
  # A leader, and standbys.
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 512Mi}

# The webhook and the controller, which share a process.
controller:
  replicas: 2
  # How long the API server waits for the webhook before it lets a pod start unprotected.
  webhookTimeoutSeconds: 5
  # Never rescued, like kube-system and decamp's own namespace.
  excludedNamespaces: []
  extraArgs: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# It turns taints, node conditions and Kueue's evictions into notices.
source:
  enabled: true
  storage: 1Gi
  storageClass: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}

agent:
  # Pods on other nodes run unprotected.
  nodeSelector: {}
  # On each node's own disk, with room for two copies of the image.
  stateDir: /var/lib/decamp-pods
  # For probes and metrics, on each node's loopback address.
  port: 9472
  # Options of `decamp pods agent`, such as --watch=aws or --kubelet-dir=DIR.
  extraArgs: []
  # For workload identity, such as eks.amazonaws.com/role-arn. Agents use their node's network, so
  # on GKE they have the node's identity instead.
  serviceAccountAnnotations: {}
  podLabels: {}
  # A CPU limit would make saves miss their grace period.
  resources:
    requests: {cpu: 500m, memory: 300Mi}

# The Jobs that run before and after an install, and before an uninstall.
hooks:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
