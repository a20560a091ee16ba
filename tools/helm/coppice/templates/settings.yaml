apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-tenants
data:
  gateway.toml: {{ .Values.tenants | quote }}
{{- range $name, $source := merge (dict "default" "") .Values.images }}
---
apiVersion: coppice.internal/v1
kind: SandboxImage
metadata:
  name: {{ $.Release.Name }}-{{ $name }}
  labels: {{- include "coppice.labels" (list $ "image") | nindent 4 }}
spec:
  name: {{ $name | quote }}
  {{- with $source }}
  source: {{ quote . }}
  {{- end }}
{{- end }}
