# GKE admits critical pods outside kube-system only where a quota names their class.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "decamp.metadata" (list . "critical") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]
