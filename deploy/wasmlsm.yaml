---
# Source: wasmlsm/crds/clustersandboxpolicies.wasmlsm.io.yaml
# Generated from the Rust types. `UPDATE_CRDS=1 cargo test -p wasmlsm-agent` writes it again.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: clustersandboxpolicies.wasmlsm.io
spec:
  group: wasmlsm.io
  names:
    categories:
    - wasmlsm
    kind: ClusterSandboxPolicy
    plural: clustersandboxpolicies
    singular: clustersandboxpolicy
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.rules
      name: Rules
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.status=='False')].message
      name: Error
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A policy that any pod can select with the annotation wasmlsm.io/policy, and
          that a SandboxConstraint can name.
        properties:
          spec:
            description: A policy document.
            properties:
              allow:
                description: The operations that the task may perform.
                nullable: true
                properties:
                  dev:
                    description: >-
                      Rules of the form null|random|terminal|c MAJOR:MINOR|b MAJOR:MINOR, then r, w
                      or rw. Put "null" in quotes.
                    items:
                      pattern: (?i)^[\s;]*((null|random|terminal|c|b)([\s;]|$)|$)
                      type: string
                    nullable: true
                    type: array
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  ipc:
                    description: >-
                      Rules of the form unix|signal|sysv|mq|ptrace|all, then a peer, then signals,
                      such as "signal web TERM".
                    items:
                      pattern: (?i)^[\s;]*((unix|signal|sysv|mq|ptrace|all)([\s;]|$)|$)
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              audit:
                description: The operations that are recorded in the audit log even when they are allowed.
                nullable: true
                properties:
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              capabilities:
                description: The Linux capabilities that the process may keep. It loses all others.
                items:
                  pattern: >-
                    (?i)^\s*(CAP_)?(CHOWN|DAC_OVERRIDE|DAC_READ_SEARCH|FOWNER|FSETID|KILL|SETGID|SETUID|SETPCAP|LINUX_IMMUTABLE|NET_BIND_SERVICE|NET_BROADCAST|NET_ADMIN|NET_RAW|IPC_LOCK|IPC_OWNER|SYS_MODULE|SYS_RAWIO|SYS_CHROOT|SYS_PTRACE|SYS_PACCT|SYS_ADMIN|SYS_BOOT|SYS_NICE|SYS_RESOURCE|SYS_TIME|SYS_TTY_CONFIG|MKNOD|LEASE|AUDIT_WRITE|AUDIT_CONTROL|SETFCAP|MAC_OVERRIDE|MAC_ADMIN|SYSLOG|WAKE_ALARM|BLOCK_SUSPEND|AUDIT_READ|PERFMON|BPF|CHECKPOINT_RESTORE)\s*$
                  type: string
                nullable: true
                type: array
              deny:
                description: >-
                  Exceptions to the allow rules. A deny rule takes precedence over every allow
                  rule.
                nullable: true
                properties:
                  dev:
                    description: >-
                      Rules of the form null|random|terminal|c MAJOR:MINOR|b MAJOR:MINOR, then r, w
                      or rw. Put "null" in quotes.
                    items:
                      pattern: (?i)^[\s;]*((null|random|terminal|c|b)([\s;]|$)|$)
                      type: string
                    nullable: true
                    type: array
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  ipc:
                    description: >-
                      Rules of the form unix|signal|sysv|mq|ptrace|all, then a peer, then signals,
                      such as "signal web TERM".
                    items:
                      pattern: (?i)^[\s;]*((unix|signal|sysv|mq|ptrace|all)([\s;]|$)|$)
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              functions:
                additionalProperties:
                  properties:
                    fs:
                      description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                      items:
                        pattern: >-
                          (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                        type: string
                      nullable: true
                      type: array
                  type: object
                description: >-
                  File rules by Wasm function name. They apply only while that function is on the
                  call stack.
                nullable: true
                type: object
              name:
                description: The name by which the IPC rules of other tasks refer to a task with this policy.
                nullable: true
                pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
                type: string
              startup:
                description: The operations that are allowed only until the task is tainted.
                nullable: true
                properties:
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              taint:
                description: The operations that taint the task, which ends its startup rules.
                nullable: true
                properties:
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              version:
                description: The version of the document's format, which is 1.
                enum:
                - 1
                - "1"
                nullable: true
                x-kubernetes-int-or-string: true
            type: object
          status:
            description: What the agents have found in a policy.
            nullable: true
            properties:
              conditions:
                description: "`Ready` says whether tasks can use the policy. If not, its message has the error."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                nullable: true
                type: array
              rules:
                description: The number of rules, if the policy is valid.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: ClusterSandboxPolicy
        type: object
        x-kubernetes-validations:
        - message: a policy's name may have at most 63 characters
          rule: size(self.metadata.name) <= 63
        - message: this is the name of a built-in policy; choose another name
          rule: "!(self.metadata.name in ['none', 'container'])"
    served: true
    storage: true
    subresources:
      status: {}

---
# Source: wasmlsm/crds/sandboxconstraints.wasmlsm.io.yaml
# Generated from the Rust types. `UPDATE_CRDS=1 cargo test -p wasmlsm-agent` writes it again.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxconstraints.wasmlsm.io
spec:
  group: wasmlsm.io
  names:
    categories:
    - wasmlsm
    kind: SandboxConstraint
    plural: sandboxconstraints
    singular: sandboxconstraint
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .spec.ceiling
      name: Ceiling
      type: string
    - jsonPath: .spec.defaultPolicy
      name: Default-Policy
      type: string
    - jsonPath: .spec.auditMode
      name: Audit-Mode
      type: boolean
    - jsonPath: .spec.native
      name: Native
      type: boolean
    - jsonPath: .spec.imagePolicy
      name: Image-Policy
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.status=='False')].message
      name: Error
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The limits and defaults for the wasmlsm tasks of the namespaces that it selects.
        properties:
          spec:
            description: >-
              The limits and defaults of some namespaces. All constraints that select a
              namespace apply to it.
            properties:
              auditMode:
                description: If false, a task that asks for audit mode is refused.
                nullable: true
                type: boolean
              ceiling:
                description: The name of the ClusterSandboxPolicy that no task may exceed.
                nullable: true
                pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
                type: string
              defaultPolicy:
                description: The name of the ClusterSandboxPolicy of a task whose annotations grant nothing.
                nullable: true
                pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
                type: string
              imagePolicy:
                description: |-
                  Whether the policy that an image carries counts by default (accept), only if the pod asks
                  for that (ignore), or never (forbid).
                enum:
                - ignore
                - accept
                - forbid
                - null
                nullable: true
                type: string
              namespaceSelector:
                description: >-
                  The namespaces that the constraint applies to. Without a selector it applies to
                  all.
                nullable: true
                properties:
                  matchExpressions:
                    description: Further requirements, all of which a namespace must meet.
                    items:
                      properties:
                        key:
                          description: The label's key.
                          type: string
                        operator:
                          description: How the label is compared with the values.
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          description: The values for In and NotIn.
                          items:
                            type: string
                          nullable: true
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: give values for In and NotIn, and for no other operator
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    nullable: true
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    description: The labels that a namespace must have.
                    nullable: true
                    type: object
                type: object
              native:
                description: If false, only Wasm may run.
                nullable: true
                type: boolean
            type: object
          status:
            description: What the agents have found in a constraint.
            nullable: true
            properties:
              conditions:
                description: |-
                  `Ready` says whether the constraint and the policies that it names are valid. If not, its
                  message has the error.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                nullable: true
                type: array
            type: object
        required:
        - spec
        title: SandboxConstraint
        type: object
    served: true
    storage: true
    subresources:
      status: {}

---
# Source: wasmlsm/crds/sandboxpolicies.wasmlsm.io.yaml
# Generated from the Rust types. `UPDATE_CRDS=1 cargo test -p wasmlsm-agent` writes it again.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxpolicies.wasmlsm.io
spec:
  group: wasmlsm.io
  names:
    categories:
    - wasmlsm
    kind: SandboxPolicy
    plural: sandboxpolicies
    singular: sandboxpolicy
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=='Ready')].status
      name: Ready
      type: string
    - jsonPath: .status.rules
      name: Rules
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.conditions[?(@.status=='False')].message
      name: Error
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          A policy that the pods of its namespace select with the annotation
          wasmlsm.io/policy.
        properties:
          spec:
            description: A policy document.
            properties:
              allow:
                description: The operations that the task may perform.
                nullable: true
                properties:
                  dev:
                    description: >-
                      Rules of the form null|random|terminal|c MAJOR:MINOR|b MAJOR:MINOR, then r, w
                      or rw. Put "null" in quotes.
                    items:
                      pattern: (?i)^[\s;]*((null|random|terminal|c|b)([\s;]|$)|$)
                      type: string
                    nullable: true
                    type: array
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  ipc:
                    description: >-
                      Rules of the form unix|signal|sysv|mq|ptrace|all, then a peer, then signals,
                      such as "signal web TERM".
                    items:
                      pattern: (?i)^[\s;]*((unix|signal|sysv|mq|ptrace|all)([\s;]|$)|$)
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              audit:
                description: The operations that are recorded in the audit log even when they are allowed.
                nullable: true
                properties:
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              capabilities:
                description: The Linux capabilities that the process may keep. It loses all others.
                items:
                  pattern: >-
                    (?i)^\s*(CAP_)?(CHOWN|DAC_OVERRIDE|DAC_READ_SEARCH|FOWNER|FSETID|KILL|SETGID|SETUID|SETPCAP|LINUX_IMMUTABLE|NET_BIND_SERVICE|NET_BROADCAST|NET_ADMIN|NET_RAW|IPC_LOCK|IPC_OWNER|SYS_MODULE|SYS_RAWIO|SYS_CHROOT|SYS_PTRACE|SYS_PACCT|SYS_ADMIN|SYS_BOOT|SYS_NICE|SYS_RESOURCE|SYS_TIME|SYS_TTY_CONFIG|MKNOD|LEASE|AUDIT_WRITE|AUDIT_CONTROL|SETFCAP|MAC_OVERRIDE|MAC_ADMIN|SYSLOG|WAKE_ALARM|BLOCK_SUSPEND|AUDIT_READ|PERFMON|BPF|CHECKPOINT_RESTORE)\s*$
                  type: string
                nullable: true
                type: array
              deny:
                description: >-
                  Exceptions to the allow rules. A deny rule takes precedence over every allow
                  rule.
                nullable: true
                properties:
                  dev:
                    description: >-
                      Rules of the form null|random|terminal|c MAJOR:MINOR|b MAJOR:MINOR, then r, w
                      or rw. Put "null" in quotes.
                    items:
                      pattern: (?i)^[\s;]*((null|random|terminal|c|b)([\s;]|$)|$)
                      type: string
                    nullable: true
                    type: array
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  ipc:
                    description: >-
                      Rules of the form unix|signal|sysv|mq|ptrace|all, then a peer, then signals,
                      such as "signal web TERM".
                    items:
                      pattern: (?i)^[\s;]*((unix|signal|sysv|mq|ptrace|all)([\s;]|$)|$)
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              functions:
                additionalProperties:
                  properties:
                    fs:
                      description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                      items:
                        pattern: >-
                          (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                        type: string
                      nullable: true
                      type: array
                  type: object
                description: >-
                  File rules by Wasm function name. They apply only while that function is on the
                  call stack.
                nullable: true
                type: object
              name:
                description: The name by which the IPC rules of other tasks refer to a task with this policy.
                nullable: true
                pattern: ^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$
                type: string
              startup:
                description: The operations that are allowed only until the task is tainted.
                nullable: true
                properties:
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              taint:
                description: The operations that taint the task, which ends its startup rules.
                nullable: true
                properties:
                  fs:
                    description: Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
                    items:
                      pattern: >-
                        (?i)(^|:[\s,]*(-?\s*(R|RDir|X|MReg|MDir|MSym|MSock|MFifo|MChar|MBlock|W|append|Trunc|D|DDir|Refer|Ioctl|\*|rw|write|read|ro)([\s,;]+|$))+)[\s;]*$
                      type: string
                    nullable: true
                    type: array
                  net:
                    description: >-
                      Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp
                      10.0.0.0/8:5432".
                    items:
                      pattern: (?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$
                      type: string
                    nullable: true
                    type: array
                type: object
              version:
                description: The version of the document's format, which is 1.
                enum:
                - 1
                - "1"
                nullable: true
                x-kubernetes-int-or-string: true
            type: object
          status:
            description: What the agents have found in a policy.
            nullable: true
            properties:
              conditions:
                description: "`Ready` says whether tasks can use the policy. If not, its message has the error."
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                nullable: true
                type: array
              rules:
                description: The number of rules, if the policy is valid.
                format: int64
                nullable: true
                type: integer
            type: object
        required:
        - spec
        title: SandboxPolicy
        type: object
        x-kubernetes-validations:
        - message: a policy's name may have at most 63 characters
          rule: size(self.metadata.name) <= 63
        - message: this is the name of a built-in policy; choose another name
          rule: "!(self.metadata.name in ['none', 'container'])"
    served: true
    storage: true
    subresources:
      status: {}

---
# Source: wasmlsm/crds/sandboxqueries.wasmlsm.io.yaml
# Generated from the Rust types. `UPDATE_CRDS=1 cargo test -p wasmlsm-agent` writes it again.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxqueries.wasmlsm.io
spec:
  group: wasmlsm.io
  names:
    kind: SandboxQuery
    plural: sandboxqueries
    singular: sandboxquery
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.node
      name: Node
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A question from `kubectl wasmlsm` to one node's agent.
        properties:
          spec:
            description: |-
              A question to one node's agent about the pods of this namespace. `kubectl wasmlsm` creates it,
              reads the answer from its status, and deletes it.
            properties:
              continue:
                description: >-
                  The `continue` of the previous answer to the same question, to get the next
                  part.
                nullable: true
                type: string
              node:
                description: The node whose agent is to answer.
                type: string
              question:
                description: What is asked.
                oneOf:
                - required:
                  - policy
                - required:
                  - auditRecords
                - required:
                  - nodes
                properties:
                  auditRecords:
                    description: What pods did in audit mode.
                    properties:
                      container:
                        description: Only the containers of this name are selected.
                        nullable: true
                        type: string
                      generateNames:
                        default: []
                        description: >-
                          The pods whose names were made from one of these `generateName` prefixes are
                          selected.
                        items:
                          type: string
                        type: array
                      names:
                        default: []
                        description: The pods with these names are selected.
                        items:
                          type: string
                        type: array
                    type: object
                  nodes:
                    description: >-
                      The names of the nodes that have the runtime, on which a deleted pod may have
                      left a log.
                    type: object
                  policy:
                    description: The rules with which a running task started, and their origins.
                    properties:
                      task:
                        description: The container's id in containerd.
                        type: string
                    required:
                    - task
                    type: object
                type: object
            required:
            - node
            - question
            type: object
          status:
            description: An agent's answer.
            nullable: true
            properties:
              continue:
                description: Set if there are more items than one answer holds.
                nullable: true
                type: string
              error:
                description: Why the agent has no answer.
                nullable: true
                type: string
              items:
                default: ""
                description: |-
                  One JSON value on each line. They are in base64, so that a guest's text cannot inflate the
                  object beyond what etcd stores.
                type: string
            type: object
        required:
        - spec
        title: SandboxQuery
        type: object
    served: true
    storage: true
    subresources:
      status: {}

---
# Source: wasmlsm/templates/agent-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wasmlsm-agent
  namespace: kube-system
---
# Source: wasmlsm/templates/installer.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wasmlsm-installer
  namespace: kube-system
automountServiceAccountToken: false
---
# Source: wasmlsm/templates/agent-rbac.yaml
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
# Source: wasmlsm/templates/tenant-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wasmlsm-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [wasmlsm.io]
    resources: [sandboxpolicies]
    verbs: [get, list, watch]
---
# Source: wasmlsm/templates/tenant-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wasmlsm-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [wasmlsm.io]
    resources: [sandboxpolicies]
    verbs: [get, list, watch, create, update, patch, delete]
  # This is the right to read the audit records and the rules of the namespace's pods.
  - apiGroups: [wasmlsm.io]
    resources: [sandboxqueries]
    verbs: [create, get, delete]

---
# Source: wasmlsm/templates/agent-rbac.yaml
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
    namespace: kube-system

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
# Source: wasmlsm/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: wasmlsm-agent
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: wasmlsm-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: wasmlsm-agent
    spec:
      serviceAccountName: wasmlsm-agent
      nodeSelector:
        wasmlsm.io/runtime: "true"
      tolerations: [{"operator":"Exists"}]
      priorityClassName: "system-node-critical"
      imagePullSecrets: []
      # The agent can be killed at any moment, and its successor cannot start until it has gone.
      terminationGracePeriodSeconds: 1
      containers:
        - name: agent
          image: example.com/wasmlsm-installer:0.1.0
          command: [/opt/wasmlsm/wasmlsm-agent]
          args:
            - --node=$(NODE_NAME)
            - --metrics=$(POD_IP):9464
            - --confirm-pods
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: metrics
              containerPort: 9464
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            periodSeconds: 5
          resources: {"limits":{"memory":"256Mi"},"requests":{"cpu":"10m","memory":"64Mi"}}
          securityContext:
            # Root owns the three directories. With no capability, the agent has only an owner's rights.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - name: state
              mountPath: /var/lib/wasmlsm/cluster
            - name: logs
              mountPath: /var/log/wasmlsm
              readOnly: true
            - name: tasks
              mountPath: /run/wasmlsm/tasks
              readOnly: true
      volumes:
        - name: state
          hostPath:
            path: /var/lib/wasmlsm/cluster
            type: DirectoryOrCreate
        - name: logs
          hostPath:
            path: "/var/log/wasmlsm"
            type: DirectoryOrCreate
        - name: tasks
          hostPath:
            path: /run/wasmlsm/tasks
            type: DirectoryOrCreate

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
      # The token can patch nodes, so it is mounted only into the container that exits.
      automountServiceAccountToken: false
      hostNetwork: true
      # systemctl needs the host's PID namespace.
      hostPID: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations: []
      imagePullSecrets: []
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
          resources: {"limits":{"memory":"1Gi"},"requests":{"cpu":"10m","memory":"16Mi"}}
          securityContext:
            privileged: true
          volumeMounts:
            - name: node
              mountPath: /node
            - name: token
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
            - name: agent-state
              mountPath: /agent-state
              readOnly: true
      # A DaemonSet needs a container that keeps running. This one is unprivileged.
      containers:
        - name: done
          image: example.com/wasmlsm-installer:0.1.0
          command: [sleep, infinity]
          resources:
            requests: { cpu: 1m, memory: 4Mi }
            limits: { memory: 32Mi }
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
      volumes:
        - name: node
          hostPath:
            path: /
        - name: token
          projected:
            defaultMode: 0400
            sources:
              - serviceAccountToken: { path: token, expirationSeconds: 600 }
              - configMap: { name: kube-root-ca.crt }
        # Once this directory exists, the shim waits for the agent. The kubelet creates it before the
        # node is labelled, so no pod can start ahead of its ceiling.
        - name: agent-state
          hostPath:
            path: /var/lib/wasmlsm/cluster
            type: DirectoryOrCreate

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
# Source: wasmlsm/templates/own-node-policy.yaml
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:wasmlsm-installer'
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
# Source: wasmlsm/templates/own-node-policy.yaml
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
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:wasmlsm-agent'
  validations:
    - expression: oldObject.spec.node in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: an agent may answer only for the node that it runs on
---
# Source: wasmlsm/templates/admission-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wasmlsm
spec:
  policyName: wasmlsm
  validationActions: [Deny]

---
# Source: wasmlsm/templates/own-node-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wasmlsm-installer
spec:
  policyName: wasmlsm-installer
  validationActions: [Deny]
---
# Source: wasmlsm/templates/own-node-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: wasmlsm-agent
spec:
  policyName: wasmlsm-agent
  validationActions: [Deny]
