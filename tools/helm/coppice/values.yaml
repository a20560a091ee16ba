# docs/guides/fleet.md goes through an installation, and docs/fleet.md has the reasons.

# The container image that tools/package makes, as REPOSITORY:TAG. Required.
image: ""
imagePullSecrets: []

registry:
  # HOST[:PORT]/PATH. Guests' memory is kept under it, so it must be private. Required.
  path: ""
  # A Secret of type kubernetes.io/dockerconfigjson that may pull, push and delete there.
  secret: ""
  plainHttp: false

# The Secret whose files are those that `coppice key create` wrote.
keysSecret: coppice-keys

# What sandboxes can start from besides `default`, as NAME: REFERENCE.
images: {}

# The text of gateway.toml. Its quotas hold on each node.
tenants: ""

# Secrets with ca.crt, tls.crt and tls.key, for node.coppice.internal and gateway.coppice.internal.
# By default the chart makes both, once.
certificates:
  nodeSecret: ""
  gatewaySecret: ""

node:
  replicas: 3
  # How many sandboxes run at once on each.
  capacity: 256
  # The most that guests see of the CPU. A sandbox moves only to a machine that has all of it.
  cpuBaseline: x86-64-v3
  # The cache of pages from the registry, on the node's volume.
  cacheMib: 8192
  # How long a node may be neither ready nor reachable before it is given up.
  lostAfterSeconds: 120
  # How long a drain waits for a sandbox's calls and connections before it ends them.
  drainPatienceSeconds: 300
  # More flags for each monitor, each as --NAME=VALUE.
  monitorFlags: []
  # What a device plugin calls /dev/kvm and /dev/userfaultfd. Without the second, memory is fetched whole.
  devices:
    kvm: devices.kubevirt.io/kvm
    userfaultfd: ""
  # For a cluster with no device plugin. The node then runs as root, with every right on its machine.
  privileged: false
  storage:
    size: 200Gi
    className: ""
  # The memory limit is the budget of its sandboxes.
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {memory: 16Gi}
  # The monitor confines itself and its workers with Landlock and seccomp, which this must allow.
  seccompProfile: {type: RuntimeDefault}
  nodeSelector: {}
  tolerations: []
  # It needs an adapter that offers the metric coppice_node_load.
  autoscaling:
    enabled: false
    maxReplicas: 10
    load: 700m

gateway:
  replicas: 2
  # Give one: a Secret of type kubernetes.io/tls, or true if an ingress does the TLS.
  tlsSecret: ""
  behindProxy: false
  # Sandboxes' ports are at PORT-ID.DOMAIN.
  domain: ""
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []
