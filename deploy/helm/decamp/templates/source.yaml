{{- if .Values.source.enabled }}
{{- $part := list . "source" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
---
# The plain manifests have a ClusterRole named decamp-source, and may be installed too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: decamp-pods-source}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: decamp-pods-source}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: decamp-pods-source}
subjects:
  - {kind: ServiceAccount, name: decamp-source, namespace: {{ quote .Release.Namespace }}}
---
# One watcher, whose volume remembers what it has announced.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
spec:
  serviceName: decamp-source
  selector: {{ include "decamp.selector" "source" }}
  template:
    metadata:
      labels: {{ include "decamp.labels" "source" }}
    spec:
      {{- include "decamp.restrictedPod" . | nindent 6 }}
      priorityClassName: {{ toJson .Values.priorityClassName }}
      serviceAccountName: decamp-source
      containers:
        - name: source
          {{- include "decamp.image" . | nindent 10 }}
          args:
            - source
            - kubernetes
            - --config=/secrets/decamp.yaml
            - --state-dir=/state
            - --log-format=json
          resources: {{ toJson .Values.source.resources }}
          {{- include "decamp.restrictedContainer" . | nindent 10 }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: state, mountPath: /state}
      volumes:
        - name: secrets
          secret: {secretName: decamp-source, defaultMode: 288}  # 0440
  volumeClaimTemplates:
    - metadata: {name: state}
      spec: {{- include "decamp.claim" .Values.source | nindent 8 }}
{{- end }}
