{{- $part := list . "nats" }}
apiVersion: v1
kind: Service
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  # The servers must find each other to become ready.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: decamp-nats}
  ports:
    - {name: nats, port: 4222}
    - {name: routes, port: 6222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "decamp.metadata" $part | nindent 2 }}
spec:
  serviceName: decamp-nats
  replicas: {{ .Values.nats.replicas }}
  podManagementPolicy: Parallel
  selector: {{ include "decamp.selector" "nats" }}
  template:
    metadata:
      labels: {{ include "decamp.labels" "nats" }}
      annotations:
        # Another decamp may write other roles, which a server reads when it starts.
        decamp/configured-by: {{ include "decamp.imageName" . | toJson }}
    spec:
      {{- include "decamp.restrictedPod" . | nindent 6 }}
      priorityClassName: {{ toJson .Values.priorityClassName }}
      automountServiceAccountToken: false
      affinity:
        # Two servers on one node would be lost together, and their budget would block its drain.
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector: {{ include "decamp.selector" "nats" }}
      containers:
        - name: nats
          image: {{ toJson .Values.nats.image }}
          command: [nats-server, --config, /secrets/$(POD_NAME).conf]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: nats, containerPort: 4222}
            - {name: routes, containerPort: 6222}
          # It fails until the streams have caught up, so an upgrade keeps a majority.
          readinessProbe:
            exec:
              command: [wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
            timeoutSeconds: 5
          resources: {{ toJson .Values.nats.resources }}
          {{- include "decamp.restrictedContainer" . | nindent 10 }}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: secrets
          secret: {secretName: decamp-nats, defaultMode: 288}  # 0440
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {{- include "decamp.claim" .Values.nats | nindent 8 }}
{{- include "decamp.budget" $part }}
