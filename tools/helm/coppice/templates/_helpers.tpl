{{/* The labels of one component. It takes (list $ NAME). */}}
{{- define "coppice.labels" -}}
app.kubernetes.io/name: coppice
app.kubernetes.io/component: {{ index . 1 }}
coppice.internal/fleet: {{ (index . 0).Release.Name | quote }}
{{- end }}

{{/* What both kinds of pod are told of themselves. */}}
{{- define "coppice.env" -}}
- {name: COPPICE_FLEET, value: {{ .Release.Name | quote }}}
- {name: COPPICE_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
- {name: COPPICE_POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
{{- end }}

{{- define "coppice.unprivileged" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* It takes (list $ NAME). */}}
{{- define "coppice.spread" -}}
- maxSkew: 1
  topologyKey: kubernetes.io/hostname
  whenUnsatisfiable: ScheduleAnyway
  labelSelector:
    matchLabels: {{- include "coppice.labels" . | nindent 6 }}
{{- end }}
