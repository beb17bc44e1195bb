{{/*
The values, with agent.enabled resolved.

`helm upgrade --reuse-values` replaces this chart's defaults with those of the installed chart, and
the first chart had none of the keys below. They repeat values.yaml, and a test compares the two.
*/}}
{{- define "wasmlsm.values" -}}
{{- $values := deepCopy .Values.AsMap }}
{{- if not (and (dig "agent" "logDirectory" "" $values) (hasKey $values "aggregateRoles")) }}
{{- $values = mergeOverwrite (include "wasmlsm.laterDefaults" . | fromYaml) $values }}
{{- end }}
{{- if not (kindIs "bool" $values.agent.enabled) }}
{{- $_ := set $values.agent "enabled" $values.installer.enabled }}
{{- end }}
{{- toYaml $values }}
{{- end }}

{{- define "wasmlsm.laterDefaults" -}}
installer:
  resources: { requests: { cpu: 10m, memory: 16Mi }, limits: { memory: 1Gi } }
agent:
  confirmPods: true
  logDirectory: /var/log/wasmlsm
  metricsPort: 9464
  priorityClassName: system-node-critical
  tolerations: [{ operator: Exists }]
  resources: { requests: { cpu: 10m, memory: 64Mi }, limits: { memory: 256Mi } }
imagePullSecrets: []
aggregateRoles: true
monitoring: { labels: {} }
{{- end }}

{{/* The part of a securityContext that every container has, except the one that installs. */}}
{{- define "wasmlsm.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end }}
