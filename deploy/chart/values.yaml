installer:
  # Without it, run `wasmlsm install` on each node, and give the node the label yourself.
  enabled: true
  # What the Dockerfile builds.
  image: example.com/wasmlsm-installer:0.1.0
  # containerd, k3s, or auto for k3s where its configuration is found.
  target: auto
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []

# What a pod's shim takes beyond its containers. docs/performance.md has the measurement.
overhead:
  memory: 4Mi

admissionPolicy:
  enabled: true
