{{/*
Before an install, the Job makes the Secrets. After it, the same Job gives the webhook its CA.
Its rights exist only while it runs.
*/}}
{{- define "decamp.initHook" -}}
annotations:
  helm.sh/hook: pre-install,post-install,pre-upgrade,post-upgrade,post-rollback
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
{{- $part := list . "init" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
  {{- include "decamp.initHook" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
  {{- include "decamp.initHook" 0 | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [decamp-roster, decamp-image-key, decamp-http-token, decamp-webhook]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [decamp-nats, decamp-engine, decamp-controller, decamp-source, decamp-agent]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
  {{- include "decamp.initHook" 1 | nindent 2 }}
{{ include "decamp.binding" (append $part "Role") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: decamp-init
  {{- include "decamp.initHook" 0 | nindent 2 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [decamp]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: decamp-init
  {{- include "decamp.initHook" 1 | nindent 2 }}
{{ include "decamp.binding" (append $part "ClusterRole") }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
  {{- include "decamp.initHook" 2 | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 1
  template:
    metadata:
      labels: {{ include "decamp.labels" "init" }}
    spec:
      {{- include "decamp.restrictedPod" . | nindent 6 }}
      serviceAccountName: decamp-init
      restartPolicy: Never
      containers:
        - name: init
          {{- include "decamp.image" . | nindent 10 }}
          args:
            - pods
            - init
            - --namespace={{ .Release.Namespace }}
            - --nats-replicas={{ .Values.nats.replicas }}
          resources: {{ toJson .Values.hooks.resources }}
          {{- include "decamp.restrictedContainer" . | nindent 10 }}
