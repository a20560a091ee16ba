"""What `tools/cluster` runs.

    __main__ ─► supervisor ─┬─ control: etcd, the API server, its controllers, the registry
                            ├─ kubelet ─► pod, for each that the chart makes
                            └─ relay: three ports on the host's loopback

The supervisor is the first process of namespaces of its own, so all of it ends with that.
"""
