# The executor runs under the node's systemd, so that jobs outlive this pod: see executor-pod.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: executor, namespace: decamp-nodes}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: decamp-executor}
  template:
    metadata:
      labels: {app.kubernetes.io/name: decamp-executor}
    spec:
      nodeSelector: {decamp/executor: "true"}
      # It is needed most on a node that is tainted because it is about to go.
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      # As the unit's TimeoutStopSec. Only a shutdown or a reclaim makes the executor slow to stop.
      terminationGracePeriodSeconds: 1560
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true
      hostNetwork: true
      containers:
        - name: executor
          image: decamp
          command: [/opt/decamp/current/deploy/kubernetes/executor-pod]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          startupProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: 9471}
            failureThreshold: 30
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: 9471}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: 9471}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          volumeMounts:
            - {name: secrets, mountPath: /run/secrets/decamp, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: decamp-nodes, defaultMode: 256}  # 0400
