{{- range $component := list "node" "gateway" }}
{{- $name := printf "%s-%s" $.Release.Name $component }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  {{- if eq $component "node" }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch, delete]}
  - {apiGroups: [coppice.internal], resources: [sandboximages], verbs: [list, watch]}
  - {apiGroups: [coppice.internal], resources: [sandboximages/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "coppice.labels" (list $ $component) | nindent 6 }}
{{- end }}
