{{- $node := .Values.node }}
{{- $labels := include "coppice.labels" (list $ "node") }}
{{- $resources := deepCopy $node.resources }}
{{- if not $node.privileged }}
{{- range $device := compact (list (required "give node.devices.kvm, or node.privileged" $node.devices.kvm) $node.devices.userfaultfd) }}
{{- $resources = merge $resources (dict "limits" (dict $device 1)) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-node
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: metrics, port: 7782}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-node
spec:
  {{- if not $node.autoscaling.enabled }}
  replicas: {{ $node.replicas }}
  {{- end }}
  serviceName: {{ .Release.Name }}-node
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        coppice.internal/tenants: {{ sha256sum .Values.tenants }}
        prometheus.io/scrape: "true"
        prometheus.io/port: "7782"
    spec:
      serviceAccountName: {{ .Release.Name }}-node
      enableServiceLinks: false
      # After its patience, a node has two minutes to move, two to copy, and two to store the rest.
      terminationGracePeriodSeconds: {{ add $node.drainPatienceSeconds 360 }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $node.nodeSelector }}
      tolerations: {{ toJson $node.tolerations }}
      topologySpreadConstraints: {{- include "coppice.spread" (list $ "node") | nindent 8 }}
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {{ toJson $node.seccompProfile }}
      containers:
        - name: node
          image: {{ .Values.image | quote }}
          args:
            - node
            - serve
            - --certificates=/run/coppice/certificates
            - {{ printf "--registry=%s" .Values.registry.path | quote }}
            {{- if .Values.registry.plainHttp }}
            - --plain-http
            {{- end }}
            - --capacity={{ int $node.capacity }}
            - --cache-mib={{ int $node.cacheMib }}
            - --lost-after={{ int $node.lostAfterSeconds }}s
            - --drain-patience={{ int $node.drainPatienceSeconds }}s
            - --
            - --cpu-baseline={{ $node.cpuBaseline }}
            {{- range $node.monitorFlags }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "coppice.env" . | nindent 12 }}
            - {name: DOCKER_CONFIG, value: /run/coppice/docker}
          ports:
            - {name: peers, containerPort: 7781}
            - {name: metrics, containerPort: 7782}
          # It is alive before it has unpacked its image, or heard from the API server.
          livenessProbe: {httpGet: {path: /healthz, port: 7782}, timeoutSeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: 7782}, timeoutSeconds: 5, periodSeconds: 2}
          resources: {{ toJson $resources }}
          securityContext:
            {{- if $node.privileged }}
            privileged: true
            runAsUser: 0
            {{- else }}
            {{- include "coppice.unprivileged" . | nindent 12 }}
            {{- end }}
          volumeMounts:
            - {name: store, mountPath: /var/lib/coppice}
            - {name: tenants, mountPath: /var/lib/coppice/gateway.toml, subPath: gateway.toml}
            - {name: certificates, mountPath: /run/coppice/certificates}
            - {name: scratch, mountPath: /tmp}
            - {name: scratch, mountPath: /var/tmp}
            {{- if .Values.registry.secret }}
            - {name: docker, mountPath: /run/coppice/docker}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: tenants, configMap: {name: {{ .Release.Name }}-tenants}}
        - name: certificates
          secret: {secretName: {{ .Values.certificates.nodeSecret | default (printf "%s-node" .Release.Name) | quote }}}
        {{- with .Values.registry.secret }}
        - name: docker
          secret: {secretName: {{ quote . }}, items: [{key: .dockerconfigjson, path: config.json}]}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $node.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ $node.storage.size | quote }}}}
{{- if $node.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .Release.Name }}-node
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ .Release.Name }}-node}
  minReplicas: {{ $node.replicas }}
  maxReplicas: {{ $node.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: coppice_node_load}
        target: {type: AverageValue, averageValue: {{ $node.autoscaling.load | quote }}}
  behavior:
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
