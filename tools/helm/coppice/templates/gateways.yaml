{{- $gateway := .Values.gateway }}
{{- $labels := include "coppice.labels" (list $ "gateway") }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $gateway.tlsSecret) }}
{{- if not (or $gateway.tlsSecret $gateway.behindProxy) }}
{{- fail "keys would cross the network in plain text: give gateway.tlsSecret, or gateway.behindProxy if an ingress does the TLS" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $gateway.service.annotations }}
spec:
  type: {{ $gateway.service.type }}
  # The build of one of E2B's templates is known only to the gateway that runs it.
  sessionAffinity: ClientIP
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: {{ lower $scheme }}, port: {{ ternary 80 443 (empty $gateway.tlsSecret) }}, targetPort: 7780}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-gateway
spec:
  replicas: {{ $gateway.replicas }}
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
      serviceAccountName: {{ .Release.Name }}-gateway
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $gateway.nodeSelector }}
      tolerations: {{ toJson $gateway.tolerations }}
      topologySpreadConstraints: {{- include "coppice.spread" (list $ "gateway") | nindent 8 }}
      securityContext:
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: {{ .Values.image | quote }}
          args:
            - node
            - gateway
            - --certificates=/run/coppice/certificates
            - --listen=0.0.0.0:7780
            - --metrics-listen=0.0.0.0:7782
            {{- if $gateway.tlsSecret }}
            - --tls-cert=/run/coppice/tls/tls.crt
            - --tls-key=/run/coppice/tls/tls.key
            {{- else }}
            - --behind-proxy
            {{- end }}
            {{- with $gateway.domain }}
            - {{ printf "--domain=%s" . | quote }}
            {{- end }}
          env: {{- include "coppice.env" . | nindent 12 }}
          ports:
            - {name: clients, containerPort: 7780}
            - {name: peers, containerPort: 7781}
            - {name: metrics, containerPort: 7782}
          # It answers once it has heard from the API server, which a restart would not hasten.
          livenessProbe: {tcpSocket: {port: 7781}, initialDelaySeconds: 10, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /healthz, port: 7780, scheme: {{ $scheme }}}, timeoutSeconds: 5, periodSeconds: 2}
          # New clients go elsewhere meanwhile.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources: {{ toJson $gateway.resources }}
          securityContext: {{- include "coppice.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: home, mountPath: /var/lib/coppice}
            - {name: keys, mountPath: /var/lib/coppice/keys}
            - {name: tenants, mountPath: /var/lib/coppice/gateway.toml, subPath: gateway.toml}
            - {name: certificates, mountPath: /run/coppice/certificates}
            - {name: scratch, mountPath: /tmp}
            {{- if $gateway.tlsSecret }}
            - {name: tls, mountPath: /run/coppice/tls}
            {{- end }}
      volumes:
        - {name: home, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
        - {name: keys, secret: {secretName: {{ .Values.keysSecret | quote }}}}
        - {name: tenants, configMap: {name: {{ .Release.Name }}-tenants}}
        - name: certificates
          secret: {secretName: {{ .Values.certificates.gatewaySecret | default (printf "%s-gateway" .Release.Name) | quote }}}
        {{- with $gateway.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
