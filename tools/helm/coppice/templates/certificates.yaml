{{- $given := .Values.certificates }}
{{- if ne (empty $given.nodeSecret) (empty $given.gatewaySecret) }}
{{- fail "give both of certificates.nodeSecret and certificates.gatewaySecret, or neither" }}
{{- end }}
{{- if not $given.nodeSecret }}
{{- /* The authority's key is kept nowhere, so no other certificate can be made. */}}
{{- $authority := genCA "coppice" 3650 }}
{{- $node := lookup "v1" "Secret" .Release.Namespace (printf "%s-node" .Release.Name) }}
{{- $gateway := lookup "v1" "Secret" .Release.Namespace (printf "%s-gateway" .Release.Name) }}
{{- range $component, $old := dict "node" $node "gateway" $gateway }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
{{- if and $node $gateway }}
data: {{- toYaml $old.data | nindent 2 }}
{{- else }}
{{- $name := printf "%s.coppice.internal" $component }}
{{- $own := genSignedCert $name nil (list $name) 3650 $authority }}
data:
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $own.Cert }}
  tls.key: {{ b64enc $own.Key }}
{{- end }}
{{- end }}
{{- end }}
