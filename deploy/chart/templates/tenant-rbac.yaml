{{- $values := include "wasmlsm.values" . | fromYaml }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wasmlsm-view
  {{- if $values.aggregateRoles }}
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
  {{- end }}
rules:
  - apiGroups: [wasmlsm.io]
    resources: [sandboxpolicies]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wasmlsm-edit
  {{- if $values.aggregateRoles }}
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
  {{- end }}
rules:
  - apiGroups: [wasmlsm.io]
    resources: [sandboxpolicies]
    verbs: [get, list, watch, create, update, patch, delete]
  # This is the right to read the audit records and the rules of the namespace's pods.
  - apiGroups: [wasmlsm.io]
    resources: [sandboxqueries]
    verbs: [create, get, delete]
