{{/*
Names do not depend on the release's. A cluster has room for one install, since a node has one
agent, and an install under another name must find the same Secrets.
*/}}

{{/* These take a list of the root and a part's name. */}}

{{- define "decamp.metadata" -}}
name: decamp-{{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {app.kubernetes.io/name: decamp-{{ index . 1 }}, app.kubernetes.io/part-of: decamp}
{{- end }}

{{/* A binding to the part's account. The list ends with Role or ClusterRole. */}}
{{- define "decamp.binding" -}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ index . 2 }}, name: decamp-{{ index . 1 }}}
subjects:
  - kind: ServiceAccount
    name: decamp-{{ index . 1 }}
    namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* For one replica, or on a cluster's only node, a budget would do nothing or block the drain. */}}
{{- define "decamp.budget" -}}
{{- $values := (first .).Values }}
{{- $wanted := and $values.disruptionBudgets (gt (int (get $values (last .)).replicas) 1) }}
{{- if and $wanted (ne (len ((lookup "v1" "Node" "" "").items | default list)) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "decamp.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector: {{ include "decamp.selector" (last .) }}
{{- end }}
{{- end }}

{{/* These take a part's name. */}}

{{- define "decamp.selector" -}}
{matchLabels: {app.kubernetes.io/name: decamp-{{ . }}}}
{{- end }}

{{- define "decamp.labels" -}}
{app.kubernetes.io/name: decamp-{{ . }}, app.kubernetes.io/part-of: decamp}
{{- end }}

{{- define "decamp.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: {{ include "decamp.selector" . }}
    matchLabelKeys: [pod-template-hash]
{{- end }}

{{/* These take the root. */}}

{{- define "decamp.imageName" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "decamp.image" -}}
image: {{ include "decamp.imageName" . | toJson }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "decamp.pod" -}}
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "decamp.restrictedPod" -}}
{{ include "decamp.pod" . }}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.nodeSelector | toJson }}
tolerations: {{ toJson .Values.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "decamp.restrictedContainer" -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* A user's text as an argument or a variable, in which the kubelet would expand $(NAME). */}}
{{- define "decamp.text" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* It takes a part's values. */}}
{{- define "decamp.claim" -}}
accessModes: [ReadWriteOnce]
{{- with .storageClass }}
storageClassName: {{ toJson . }}
{{- end }}
resources:
  requests: {storage: {{ toJson .storage }}}
{{- end }}
