{{/* The Job has the controller's rights, and a few more while it runs. */}}
{{- define "decamp.uninstallHook" -}}
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: decamp-uninstall
  {{- include "decamp.uninstallHook" 0 | nindent 2 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [decamp]
    verbs: [delete]
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: decamp-uninstall
  {{- include "decamp.uninstallHook" 1 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: decamp-uninstall}
subjects:
  - {kind: ServiceAccount, name: decamp-controller, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "decamp.metadata" (list . "uninstall") | nindent 2 }}
  {{- include "decamp.uninstallHook" 2 | nindent 2 }}
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{ include "decamp.labels" "uninstall" }}
    spec:
      {{- include "decamp.restrictedPod" . | nindent 6 }}
      serviceAccountName: decamp-controller
      restartPolicy: Never
      containers:
        - name: uninstall
          {{- include "decamp.image" . | nindent 10 }}
          args:
            - pods
            - uninstall
            - --config=/secrets/decamp.yaml
            - --namespace={{ .Release.Namespace }}
            - --webhook=decamp
          resources: {{ toJson .Values.hooks.resources }}
          {{- include "decamp.restrictedContainer" . | nindent 10 }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: decamp-controller, defaultMode: 288}  # 0440
