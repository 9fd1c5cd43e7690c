{{- $server := list $ "server" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "luthier.metadata" $server | nindent 2 }}
spec:
  replicas: {{ .Values.server.replicas }}
  selector:
    matchLabels:
      {{- include "luthier.labels" $server | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "luthier.labels" $server | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      {{- include "luthier.pod" $ | nindent 6 }}
      containers:
        - {{- include "luthier.container" (list $ "cpu") | nindent 10 }}
          args: [serve, --no-worker, --listen, "0.0.0.0:8080"]
          env:
            {{- include "luthier.env" $ | nindent 12 }}
            - name: LUTHIER_API_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ required "Set secrets.adminKey to a Secret with LUTHIER_API_KEY" .Values.secrets.adminKey | quote }}
                  key: LUTHIER_API_KEY
            {{- with .Values.ingress.host }}
            - {name: LUTHIER_PUBLIC_URL, value: {{ printf "https://%s" . | quote }}}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          # The Service goes on sending requests for a moment after the pod is told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: http}, timeoutSeconds: 5}
          resources: {{ toJson .Values.server.resources }}
      volumes:
        {{- include "luthier.volumes" "" | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "luthier.metadata" $server | nindent 2 }}
spec:
  selector:
    {{- include "luthier.labels" $server | nindent 4 }}
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- if .Values.ingress.host }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "luthier.metadata" $server | nindent 2 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - hosts: [{{ .Values.ingress.host | quote }}]
      secretName: {{ required "Set ingress.tlsSecret to the Secret with the host's certificate" .Values.ingress.tlsSecret | quote }}
  rules:
    - host: {{ .Values.ingress.host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ .Release.Name }}-server, port: {name: http}}
{{- end }}
