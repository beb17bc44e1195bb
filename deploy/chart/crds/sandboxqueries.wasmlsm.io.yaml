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
