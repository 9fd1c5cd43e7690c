{{/* The labels that select one component's pods. Takes (list $ "component"). */}}
{{- define "luthier.labels" -}}
app.kubernetes.io/name: luthier
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* A resource's name and labels. Takes (list $ "component"). */}}
{{- define "luthier.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
labels:
  {{- include "luthier.labels" . | nindent 2 }}
{{- end }}

{{- define "luthier.connections" -}}
{{ required "Set secrets.connections to a Secret with DATABASE_URL and LUTHIER_STORAGE_URL" .Values.secrets.connections | quote }}
{{- end }}

{{/* What every pod has. */}}
{{- define "luthier.pod" -}}
{{- with .Values.serviceAccountName -}}
serviceAccountName: {{ . | quote }}
{{ end -}}
automountServiceAccountToken: false
# A Service's variables would begin with LUTHIER_, like the program's own.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What every container has. Takes (list $ "cpu") or (list $ "gpu"). */}}
{{- define "luthier.container" -}}
name: luthier
image: {{ required (printf "Set image.%s to an image built from the Dockerfile" (last .)) (get (first .).Values.image (last .)) | quote }}
envFrom:
  - secretRef: {name: {{ include "luthier.connections" (first .) }}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: data, mountPath: /data}
  - {name: tmp, mountPath: /tmp}
{{- end }}
