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
        resources: [pods, pods/status, pods/ephemeralcontainers, replicationcontrollers]
      # Checking a workload's template gives the error to whoever applies it, and not to a controller.
      - apiGroups: [apps]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [daemonsets, deployments, replicasets, statefulsets]
      - apiGroups: [batch]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [cronjobs, jobs]
  variables:
    - name: knownKeys
      expression: >-
        ['policy', 'policy-inline', 'fs-allow', 'fs-deny', 'net-allow', 'net-deny', 'dev-allow', 'dev-deny',
        'ipc-allow', 'ipc-deny', 'image-policy', 'mode', 'bpf', 'log', 'ca-file', 'fs-review', 'http-reuse',
        'http-listen', 'http-timeout', 'http-concurrency', 'http-memory', 'http-connections', 'http-health',
        'wasm-stack']
    - name: isPod
      expression: request.resource.resource == 'pods'
    # The pod or the pod template, followed by its previous version if there is one.
    - name: versions
      expression: >-
        [dyn(object), dyn(oldObject)].filter(it, it != null).map(it, variables.isPod ? it
        : request.resource.resource == 'cronjobs' ? it.spec.jobTemplate.spec.template : it.spec.template)
    - name: pod
      expression: variables.versions[0]
    - name: oldPod
      expression: variables.versions[size(variables.versions) - 1]
    # An update that makes no new pods is not checked like a creation, so that an object from before
    # this policy can still be scaled, labelled and deleted.
    - name: isNew
      expression: oldObject == null || !variables.isPod && variables.pod != variables.oldPod
    - name: now
      expression: variables.pod.?metadata.?annotations.orValue({})
    - name: before
      expression: "variables.isNew ? dyn({}) : variables.oldPod.?metadata.?annotations.orValue({})"
    # The wasmlsm keys that this request sets, and those that it removes.
    - name: written
      expression: >-
        variables.now.filter(key, key.lowerAscii().startsWith('wasmlsm.io/')
        && !(key in variables.before && variables.before[key] == variables.now[key]))
    - name: removed
      expression: variables.before.filter(key, key.lowerAscii().startsWith('wasmlsm.io/') && !(key in variables.now))
    - name: unknown
      expression: variables.written.filter(key, !(key.lowerAscii().split('/')[1].split('.')[0] in variables.knownKeys))
    - name: containers
      expression: (variables.pod.spec.containers + variables.pod.spec.?initContainers.orValue([])).map(it, it.name)
    # The keys of the form KEY.CONTAINER for a container that the pod does not have, or not yet.
    - name: forOthers
      expression: >-
        (variables.written + variables.removed).filter(key, size(key.split('.')) > 2
        && !variables.containers.exists(name, key.lowerAscii().split('.', 3)[2] == name)
        && !variables.oldPod.spec.?ephemeralContainers.orValue([]).exists(it, key.lowerAscii().split('.', 3)[2] == it.name))
    - name: stray
      expression: variables.forOthers.filter(key, variables.isNew && key.lowerAscii().split('.', 3)[2] != 'debugger')
    - name: hasRuntimeClass
      expression: variables.pod.spec.?runtimeClassName.orValue('') == 'wasmlsm'
    - name: startsContainer
      expression: >-
        variables.isNew || ['containers', 'initContainers', 'ephemeralContainers'].exists(list,
        variables.pod.spec[?list].orValue([]).map(it, it.image) != variables.oldPod.spec[?list].orValue([]).map(it, it.image))
  validations:
    - expression: >-
        variables.hasRuntimeClass || !variables.startsContainer
        || namespaceObject.metadata.?labels[?'wasmlsm.io/enforce'].orValue('') != 'true'
      message: "this namespace is labelled wasmlsm.io/enforce=true, so its pods must have `runtimeClassName: wasmlsm`"
    - expression: variables.hasRuntimeClass || size(variables.written) == 0
      message: "another runtime would ignore the wasmlsm.io annotations; add `runtimeClassName: wasmlsm`"
    - expression: variables.written.all(key, key.startsWith('wasmlsm.io/'))
      message: "containerd passes on only annotations that start with `wasmlsm.io/` in lower case"
    - expression: size(variables.unknown) == 0
      messageExpression: "'unknown key `' + variables.unknown[0] + '`; use one of: ' + variables.knownKeys.join(', ')"
    - expression: size(variables.stray) == 0
      messageExpression: >-
        '`' + variables.stray[0] + '` names no container of this pod; use its name, or `debugger` for ephemeral containers'
    # A container that restarts would get the changed rules.
    - expression: >-
        variables.isNew || (variables.written + variables.removed).all(key, key in variables.forOthers
        && request.?subResource.orValue('') == '')
      message: "a pod's wasmlsm.io annotations cannot be changed, except for those of an ephemeral container that is still to be added; replace the pod"
    # A controller copies its own annotations to the objects that it owns.
    - expression: >-
        variables.isPod || has(object.metadata.ownerReferences) || object.metadata.?annotations.orValue({}).all(key,
        !key.lowerAscii().startsWith('wasmlsm.io/') || oldObject != null && key in oldObject.metadata.?annotations.orValue({}))
      message: "wasmlsm.io annotations do not reach the pods from here; move them to the pod template's `metadata`"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wasmlsm
spec:
  policyName: wasmlsm
  validationActions: [Deny]
{{- end }}
