installer:
  # If the installer is disabled, run `wasmlsm install` on each node and label the node
  # wasmlsm.io/runtime=true yourself.
  enabled: true
  # The installer image, which the Dockerfile builds.
  image: example.com/wasmlsm-installer:0.1.0
  # One of containerd, k3s, rke2, k0s and microk8s, or auto to detect it on each node.
  target: auto
  # The data directory of k3s, RKE2 or k0s, if it cannot be found from their service or
  # configuration.
  dataDir: ""
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []

# The resources that a pod's shim uses in addition to its containers. docs/performance.md has the
# measurement.
overhead:
  memory: 4Mi

admissionPolicy:
  enabled: true
