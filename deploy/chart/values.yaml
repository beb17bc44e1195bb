installer:
  # If the installer is disabled, run `wasmlsm install` on each node and label the node
  # wasmlsm.io/runtime=true yourself. For the agent, first create /var/lib/wasmlsm/cluster there.
  enabled: true
  # The image that the Dockerfile builds. It has the agent too.
  image: example.com/wasmlsm-installer:0.1.0
  # One of containerd, k3s, rke2, k0s and microk8s, or auto to detect it on each node.
  target: auto
  # The data directory of k3s, RKE2 or k0s, if it cannot be found from their service or
  # configuration.
  dataDir: ""
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  priorityClassName: ""
  # The resources of the container that installs. It holds the programs in memory to compare them.
  resources:
    requests: { cpu: 10m, memory: 16Mi }
    limits: { memory: 1Gi }

# The agent brings SandboxPolicy and SandboxConstraint objects to each node that has the label
# wasmlsm.io/runtime=true, and reports denials. Without it, those objects have no effect.
agent:
  # true or false. null means the same as installer.enabled.
  enabled: null
  # Whether a new pod waits until the agent has checked its namespace with the API server. With
  # false, pods also start while the agent is down, under the constraints that it last saw.
  confirmPods: true
  # `dir` under `[logs]` in the nodes' /etc/wasmlsm/config.toml.
  logDirectory: /var/log/wasmlsm
  metricsPort: 9464
  # New pods wait for the agent, so it must not be evicted before them or kept off their nodes.
  priorityClassName: system-node-critical
  tolerations:
    - operator: Exists
  resources:
    requests: { cpu: 10m, memory: 64Mi }
    limits: { memory: 256Mi }

# For all of the chart's pods, such as [{name: my-registry}].
imagePullSecrets: []

# Whether Kubernetes' edit and admin roles may write SandboxPolicy objects and use `kubectl
# wasmlsm`, and its view role may read SandboxPolicy objects.
aggregateRoles: true

monitoring:
  # These two need the Prometheus Operator.
  podMonitor: false
  prometheusRule: false
  # A ConfigMap with the label grafana_dashboard, which Grafana's sidecar loads.
  dashboard: false
  # Labels for these three objects, such as those that your Prometheus selects.
  labels: {}

# The resources that a pod's shim uses in addition to its containers. docs/performance.md has the
# measurement.
overhead:
  memory: 4Mi

admissionPolicy:
  enabled: true
