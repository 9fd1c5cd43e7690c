{{- $worker := list $ "gpu-worker" }}
{{- with .Values.gpuWorker.autoscaling }}
{{- if .enabled }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "luthier.metadata" $worker | nindent 2 }}
spec:
  secretTargetRef:
    - {parameter: connection, name: {{ include "luthier.connections" $ }}, key: DATABASE_URL}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "luthier.metadata" $worker | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $.Release.Name }}-gpu-worker}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  pollingInterval: 10
  cooldownPeriod: {{ .idleSeconds }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ min .idleSeconds 3600 }}}
  triggers:
    - type: postgresql
      authenticationRef: {name: {{ $.Release.Name }}-gpu-worker}
      metadata:
        query: SELECT count(*) FROM jobs WHERE status IN ('queued', 'running')
        targetQueryValue: "1"
{{- end }}
{{- end }}
