{{- /*
RBAC cannot limit a DaemonSet's pod to its own node. These policies do, by the node's name in the
pod's token.
*/}}
{{- if .Values.admissionPolicy.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: wasmlsm-installer
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes]
  matchConditions:
    - name: installer
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:wasmlsm-installer'
  variables:
    - name: now
      expression: object.metadata.?labels.orValue({})
    - name: before
      expression: oldObject.metadata.?labels.orValue({})
  validations:
    - expression: object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: the installer may change only the node that it runs on
    - expression: >-
        object.spec == oldObject.spec
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && variables.before.all(key, key in variables.now)
        && variables.now.all(key, key == 'wasmlsm.io/runtime'
        || (key in variables.before && variables.before[key] == variables.now[key]))
      message: the installer may only set the label wasmlsm.io/runtime
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: wasmlsm-agent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [wasmlsm.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [sandboxqueries/status]
  matchConditions:
    - name: agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:wasmlsm-agent'
  validations:
    - expression: oldObject.spec.node in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: an agent may answer only for the node that it runs on
{{- range list "wasmlsm-installer" "wasmlsm-agent" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}
{{- end }}
