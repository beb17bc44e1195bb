---
# Source: wasmlsm/templates/installer.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wasmlsm-installer
  namespace: kube-system
---
# Source: wasmlsm/templates/installer.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wasmlsm-installer
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
# Source: wasmlsm/templates/installer.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wasmlsm-installer
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: wasmlsm-installer
subjects:
  - kind: ServiceAccount
    name: wasmlsm-installer
    namespace: kube-system
---
# Source: wasmlsm/templates/installer.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: wasmlsm-installer
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: wasmlsm-installer
  template:
    metadata:
      labels:
        app.kubernetes.io/name: wasmlsm-installer
    spec:
      serviceAccountName: wasmlsm-installer
      hostNetwork: true
      # systemctl needs the host's PID namespace.
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations: []
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: install
          image: example.com/wasmlsm-installer:0.1.0
          command: [/opt/wasmlsm/install-node, auto]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            privileged: true
          volumeMounts:
            - name: node
              mountPath: /node
      # A DaemonSet needs a container that keeps running. This one is unprivileged.
      containers:
        - name: done
          image: example.com/wasmlsm-installer:0.1.0
          command: [sleep, infinity]
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      volumes:
        - name: node
          hostPath:
            path: /

---
# Source: wasmlsm/templates/runtime-class.yaml
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: wasmlsm
handler: wasmlsm
overhead:
  podFixed:
    memory: 4Mi
scheduling:
  nodeSelector:
    wasmlsm.io/runtime: "true"

---
# Source: wasmlsm/templates/admission-policy.yaml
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
# Source: wasmlsm/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wasmlsm
spec:
  policyName: wasmlsm
  validationActions: [Deny]
