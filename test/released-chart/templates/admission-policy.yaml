{{- if .Values.admissionPolicy.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: wasmlsm
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A pod's annotations can be changed through its status too.
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status]
  variables:
    - name: now
      expression: object.metadata.?annotations.orValue({})
    - name: before
      expression: "oldObject == null ? variables.now : oldObject.metadata.?annotations.orValue({})"
    - name: keys
      expression: variables.now.filter(key, key.lowerAscii().startsWith('wasmlsm.io/'))
  validations:
    - expression: >-
        oldObject != null || size(variables.keys) == 0
        || object.spec.?runtimeClassName.orValue('') == 'wasmlsm'
      message: "another runtime would ignore the wasmlsm.io annotations; add `runtimeClassName: wasmlsm`"
    - expression: variables.keys.all(key, key.startsWith('wasmlsm.io/')) || oldObject != null
      message: "containerd passes on only annotations that start with `wasmlsm.io/` in lower case"
    - expression: >-
        oldObject != null || variables.keys.all(key, size(key.split('.')) < 3
        || object.spec.containers.exists(container, key.endsWith('.' + container.name))
        || object.spec.?initContainers.orValue([]).exists(container, key.endsWith('.' + container.name)))
      message: "a wasmlsm.io/KEY.CONTAINER annotation names no container of this pod"
    - expression: >-
        variables.keys.all(key, key in variables.before && variables.before[key] == variables.now[key])
        && variables.before.all(key, !key.lowerAscii().startsWith('wasmlsm.io/') || key in variables.now)
      message: "a pod's wasmlsm.io annotations cannot be changed; replace the pod"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wasmlsm
spec:
  policyName: wasmlsm
  validationActions: [Deny]
{{- end }}
