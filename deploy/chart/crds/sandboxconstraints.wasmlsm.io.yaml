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
