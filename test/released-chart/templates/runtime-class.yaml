apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: wasmlsm
handler: wasmlsm
overhead:
  podFixed: {{- toYaml .Values.overhead | nindent 4 }}
scheduling:
  nodeSelector:
    wasmlsm.io/runtime: "true"
