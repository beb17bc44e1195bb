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
