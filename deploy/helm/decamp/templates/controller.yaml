{{- $part := list . "controller" }}
{{- $controller := .Values.controller }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: decamp-controller}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
  # It labels the nodes that a pod must avoid.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: decamp-controller}
{{ include "decamp.binding" (append $part "ClusterRole") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [decamp-controller]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [decamp-groups, decamp-unprotected]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
{{ include "decamp.binding" (append $part "Role") }}
---
# The controller fills in these three. They are made here so that an uninstall deletes them.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "decamp.metadata" (list . "groups") | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "decamp.metadata" (list . "unprotected") | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $controller.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector: {{ include "decamp.selector" "controller" }}
  template:
    metadata:
      labels: {{ include "decamp.labels" "controller" }}
    spec:
      {{- include "decamp.restrictedPod" . | nindent 6 }}
      {{- include "decamp.spread" "controller" | nindent 6 }}
      priorityClassName: {{ toJson .Values.priorityClassName }}
      serviceAccountName: decamp-controller
      containers:
        - name: controller
          {{- include "decamp.image" . | nindent 10 }}
          args:
            - pods
            - controller
            - --namespace={{ .Release.Namespace }}
            - {{ include "decamp.text" (print "--image=" (include "decamp.imageName" .)) }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --tls-cert=/certificate/tls.crt
            - --tls-key=/certificate/tls.key
            - --log-format=json
            {{- range $controller.extraArgs }}
            - {{ include "decamp.text" . }}
            {{- end }}
          env:
            # As a variable, it also serves the commands that `kubectl exec` runs.
            - {name: DECAMP_CONFIG, value: /secrets/decamp.yaml}
          ports:
            - {name: https, containerPort: 8443}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # It answers until the Service has dropped it, or a drain's replacements would miss it.
            preStop:
              sleep: {seconds: 3}
          resources: {{ toJson $controller.resources }}
          {{- include "decamp.restrictedContainer" . | nindent 10 }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: certificate, mountPath: /certificate, readOnly: true}
      volumes:
        - name: secrets
          secret: {secretName: decamp-controller, defaultMode: 288}  # 0440
        - name: certificate
          secret: {secretName: decamp-webhook, defaultMode: 288}
{{- include "decamp.budget" $part }}
