{{- if (include "wasmlsm.values" . | fromYaml).agent.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wasmlsm-agent
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wasmlsm-agent
rules:
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [wasmlsm.io]
    resources: [sandboxpolicies, clustersandboxpolicies, sandboxconstraints]
    verbs: [list, watch]
  - apiGroups: [wasmlsm.io]
    resources: [sandboxpolicies/status, clustersandboxpolicies/status, sandboxconstraints/status]
    verbs: [patch]
  # For the denials.
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
  # For `kubectl wasmlsm`, which also asks for the names of the nodes that have the runtime.
  - apiGroups: [wasmlsm.io]
    resources: [sandboxqueries]
    verbs: [get, list, watch]
  - apiGroups: [wasmlsm.io]
    resources: [sandboxqueries/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wasmlsm-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: wasmlsm-agent
subjects:
  - kind: ServiceAccount
    name: wasmlsm-agent
    namespace: {{ .Release.Namespace }}
{{- end }}
