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
  fsGroupChangePolicy: OnRootMismatch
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
  - {name: hub, mountPath: /data/hub}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{/* Every container's variables. A pod with no storage URL would keep files on its own disk, so it must not start. */}}
{{- define "luthier.env" -}}
- {name: LUTHIER_LOG_FORMAT, value: json}
{{- range $name := list "DATABASE_URL" "LUTHIER_STORAGE_URL" }}
- name: {{ $name }}
  valueFrom:
    secretKeyRef: {name: {{ include "luthier.connections" $ }}, key: {{ $name }}}
{{- end }}
{{- end }}

{{/* Every pod's volumes. Takes the name of a claim for the Hub's cache, or "". */}}
{{- define "luthier.volumes" -}}
- {name: data, emptyDir: {}}
- {name: tmp, emptyDir: {}}
- name: hub
  {{- with . }}
  persistentVolumeClaim: {claimName: {{ . | quote }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}
