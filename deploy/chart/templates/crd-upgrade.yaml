{{- /*
Helm applies crds/ only on the first install, so this Job applies them before each upgrade. They are
not templates, because `helm uninstall` would then delete them, and every stored policy with them.
The Job's account exists only while the upgrade runs.
*/}}
{{- $values := include "wasmlsm.values" . | fromYaml }}
{{- $hook := dict "helm.sh/hook" "pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- if $values.agent.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: wasmlsm-crds
  namespace: {{ .Release.Namespace }}
  annotations: {{- toYaml $hook | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: wasmlsm-crds
  annotations: {{- toYaml $hook | nindent 4 }}
rules:
  # A server-side apply names its object, so even `create` can be limited to these.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [create, patch]
    resourceNames:
      {{- range $path, $_ := .Files.Glob "crds/*.yaml" }}
      - {{ ($.Files.Get $path | fromYaml).metadata.name }}
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: wasmlsm-crds
  annotations: {{- toYaml $hook | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: wasmlsm-crds
subjects:
  - kind: ServiceAccount
    name: wasmlsm-crds
    namespace: {{ .Release.Namespace }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: wasmlsm-crds
  namespace: {{ .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-weight: "1"
    # A Job that has failed is kept for its log.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    spec:
      serviceAccountName: wasmlsm-crds
      restartPolicy: Never
      nodeSelector: {{- toYaml $values.installer.nodeSelector | nindent 8 }}
      tolerations: {{ toJson $values.installer.tolerations }}
      imagePullSecrets: {{ toJson $values.imagePullSecrets }}
      containers:
        - name: apply
          image: {{ $values.installer.image }}
          command: [/opt/wasmlsm/kubectl-wasmlsm, apply-crds]
          resources: {{ toJson $values.agent.resources }}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            {{- include "wasmlsm.unprivileged" . | nindent 12 }}
{{- end }}
