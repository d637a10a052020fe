{{/* What the entries share. It takes a list of the root and a path. `pods init` adds the CA. */}}
{{- define "decamp.webhook" -}}
{{- $root := first . -}}
clientConfig:
  service: {name: decamp-webhook, namespace: {{ quote $root.Release.Namespace }}, path: {{ last . }}}
admissionReviewVersions: [v1]
sideEffects: None
failurePolicy: Ignore
timeoutSeconds: {{ $root.Values.controller.webhookTimeoutSeconds }}
reinvocationPolicy: IfNeeded
{{- end }}
{{- $never := concat (list .Release.Namespace "kube-system") .Values.controller.excludedNamespaces }}
{{- $elsewhere := dict "key" "kubernetes.io/metadata.name" "operator" "NotIn" "values" $never }}
apiVersion: v1
kind: Service
metadata: {{- include "decamp.metadata" (list . "webhook") | nindent 2 }}
spec:
  selector: {app.kubernetes.io/name: decamp-controller}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: decamp}
webhooks:
  - name: pods.rescue.decamp
    {{- include "decamp.webhook" (list . "/mutate") | nindent 4 }}
    namespaceSelector:
      matchExpressions: [{{ toJson $elsewhere }}]
    objectSelector:
      matchLabels: {decamp/rescue: "true"}
    rules:
      - &pods {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  - name: owners.rescue.decamp
    {{- include "decamp.webhook" (list . "/mutate") | nindent 4 }}
    namespaceSelector:
      matchExpressions: [{{ toJson $elsewhere }}]
    # A selector cannot see the labels of a pod template.
    matchConditions:
      - name: labelled
        expression: >-
          'decamp/rescue' in object.metadata.?labels.orValue({}) ||
          'decamp/rescue' in object.spec.template.?metadata.?labels.orValue({})
    rules:
      - &jobs {apiGroups: [batch], apiVersions: [v1], resources: [jobs], operations: [CREATE]}
      - &apps
        apiGroups: [apps]
        apiVersions: [v1]
        resources: [deployments, statefulsets]
        operations: [CREATE, UPDATE]
  - name: namespaces.rescue.decamp
    {{- include "decamp.webhook" (list . "/mutate-namespace") | nindent 4 }}
    namespaceSelector:
      matchLabels: {decamp/rescue: "true"}
      matchExpressions: [{{ toJson $elsewhere }}]
    objectSelector:
      matchExpressions: [{key: decamp/rescue, operator: NotIn, values: ["false"]}]
    rules: [*pods, *jobs, *apps]
