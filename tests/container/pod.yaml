# The security settings and mounts are those of a node in tools/helm/coppice.
apiVersion: v1
kind: Pod
metadata:
  name: coppice
spec:
  hostNetwork: true
  enableServiceLinks: false
  terminationGracePeriodSeconds: 300
  securityContext:
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
    # The group of /dev/kvm, which a container gets with the host's owner and mode.
    supplementalGroups: [993]
  containers:
    - name: gateway
      image: localhost/coppice:test
      imagePullPolicy: Never
      args: [gateway]
      env:
        - {name: COPPICE_TIME_SCALE, value: "10"}
      resources:
        limits: {memory: 3Gi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: store, mountPath: /var/lib/coppice}
        - {name: scratch, mountPath: /tmp}
        - {name: scratch, mountPath: /var/tmp}
  volumes:
    - {name: scratch, emptyDir: {}}
    - {name: store, hostPath: {path: /tmp/node/store, type: Directory}}
