installer:
  # Without it, run `wasmlsm install` on each node, and give the node the label yourself.
  enabled: true
  # What the Dockerfile builds.
  image: example.com/wasmlsm-installer:0.1.0
  # containerd, k3s, rke2, k0s, microk8s, or auto for the one that each node has.
  target: auto
  # The data directory of k3s, RKE2 or k0s, if their service and configuration do not say.
  dataDir: ""
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []

# What a pod's shim takes beyond its containers. docs/performance.md has the measurement.
overhead:
  memory: 4Mi

admissionPolicy:
  enabled: true
