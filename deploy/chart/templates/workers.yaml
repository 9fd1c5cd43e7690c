{{- range $kind, $settings := dict "cpu" .Values.cpuWorker "gpu" .Values.gpuWorker }}
{{- $worker := list $ (printf "%s-worker" $kind) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "luthier.metadata" $worker | nindent 2 }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $settings) }}
  replicas: {{ $settings.replicas }}
  {{- end }}
  # A new pod needs the GPU that an old one holds.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "luthier.labels" $worker | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "luthier.labels" $worker | nindent 8 }}
    spec:
      {{- include "luthier.pod" $ | nindent 6 }}
      # Time to checkpoint the job and hand it back.
      terminationGracePeriodSeconds: 150
      {{- range $field := list "runtimeClassName" "nodeSelector" "tolerations" }}
      {{- with get $settings $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - {{- include "luthier.container" (list $ $kind) | nindent 10 }}
          args:
            - worker
            - --health-listen=0.0.0.0:8081
            - {{ eq $kind "gpu" | ternary "--device=cuda:0" "--no-training" }}
          env:
            {{- include "luthier.env" $ | nindent 12 }}
            {{- if dig "resources" "requests" "cpu" "" $settings }}
            # With no limit on its CPU, a pod would take all of the node's cores for its own.
            {{- range $name := list "LUTHIER_THREADS" "RAYON_NUM_THREADS" }}
            - {name: {{ $name }}, valueFrom: {resourceFieldRef: {resource: requests.cpu}}}
            {{- end }}
            {{- end }}
          ports:
            - {name: health, containerPort: 8081}
          startupProbe: {httpGet: {path: /healthz, port: health}, periodSeconds: 5, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: health}, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: health}, timeoutSeconds: 5}
          resources: {{ toJson $settings.resources }}
      volumes:
        {{- include "luthier.volumes" $settings.dataClaim | nindent 8 }}
{{- end }}
