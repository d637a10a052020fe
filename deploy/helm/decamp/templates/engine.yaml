{{- $part := list . "engine" }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.engine.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector: {{ include "decamp.selector" "engine" }}
  template:
    metadata:
      labels: {{ include "decamp.labels" "engine" }}
    spec:
      {{- include "decamp.restrictedPod" . | nindent 6 }}
      {{- include "decamp.spread" "engine" | nindent 6 }}
      priorityClassName: {{ toJson .Values.priorityClassName }}
      automountServiceAccountToken: false
      containers:
        - name: engine
          {{- include "decamp.image" . | nindent 10 }}
          args:
            - engine
            - --config=/secrets/decamp.yaml
            - --rules=/rules
            - --http=0.0.0.0:9470
            - --http-token-file=/secrets/token
            - --log-format=json
          ports:
            - {name: http, containerPort: 9470}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.engine.resources }}
          {{- include "decamp.restrictedContainer" . | nindent 10 }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: rules, mountPath: /rules, readOnly: true}
            {{- if .Values.rules.secret }}
            - {name: rule-secrets, mountPath: /rule-secrets, readOnly: true}
            {{- end }}
      volumes:
        - name: secrets
          projected:
            defaultMode: 288  # 0440
            sources:
              - secret: {name: decamp-engine}
              - secret: {name: decamp-http-token}
        - name: rules
          configMap: {name: {{ .Values.rules.configMap | default "decamp-rules" | toJson }}}
        {{- with .Values.rules.secret }}
        - name: rule-secrets
          secret: {secretName: {{ toJson . }}, defaultMode: 288}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
spec:
  selector: {app.kubernetes.io/name: decamp-engine}
  ports:
    - {name: http, port: 9470, targetPort: http}
{{- if not .Values.rules.configMap }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "decamp.metadata" (list . "rules") | nindent 2 }}
data:
  rules.yaml: {{ toJson .Values.rules.text }}
{{- end }}
{{- include "decamp.budget" $part }}
