{{- $part := list . "agent" }}
{{- $agent := .Values.agent }}
{{- $store := .Values.store }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
  annotations: {{ toJson $agent.serviceAccountAnnotations }}
---
# Every node has this account's token, so it changes nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: decamp-agent}
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list, watch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: decamp-agent}
{{ include "decamp.binding" (append $part "ClusterRole") }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
spec:
  selector: {{ include "decamp.selector" "agent" }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%, maxSurge: 0}  # Two agents cannot share a state folder.
  template:
    metadata:
      labels: {{ merge (include "decamp.labels" "agent" | fromYaml) $agent.podLabels | toJson }}
    spec:
      {{- include "decamp.pod" . | nindent 6 }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $agent.nodeSelector | toJson }}
      # It is needed most on a node that is tainted because it is about to go.
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      # Only a shutdown or a reclaim makes it slow to stop.
      terminationGracePeriodSeconds: 600
      serviceAccountName: decamp-agent
      hostPID: true
      # Shims outlive this pod, and must still reach the store.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      containers:
        - name: agent
          {{- include "decamp.image" . | nindent 10 }}
          args:
            - pods
            - agent
            - --config=/secrets/decamp.yaml
            - --node=$(NODE_NAME)
            - --address=$(HOST_IP)
            - {{ include "decamp.text" (print "--store=" ($store.url | default "/store/decamp")) }}
            - --key-file=/secrets/keys
            - --state-dir=/var/lib/decamp-pods
            - --http=127.0.0.1:{{ $agent.port }}
            - --log-format=json
            {{- range $agent.extraArgs }}
            - {{ include "decamp.text" . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: HOST_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            {{- range $name, $value := $store.env }}
            - {name: {{ toJson $name }}, value: {{ include "decamp.text" $value }}}
            {{- end }}
          {{- with $store.secret }}
          envFrom:
            - secretRef: {name: {{ toJson . }}}
          {{- end }}
          # Its first start on a node copies the image.
          startupProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: {{ $agent.port }}}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: {{ $agent.port }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: {{ $agent.port }}}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $agent.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: state, mountPath: /var/lib/decamp-pods}
            {{- if $store.claim }}
            - {name: store, mountPath: /store}
            {{- end }}
      volumes:
        - name: secrets
          projected:
            defaultMode: 256  # 0400
            sources:
              - secret: {name: decamp-agent}
              - secret: {name: decamp-image-key}
        - name: state
          hostPath: {path: {{ toJson $agent.stateDir }}, type: DirectoryOrCreate}
        {{- with $store.claim }}
        - name: store
          persistentVolumeClaim: {claimName: {{ toJson . }}}
        {{- end }}
