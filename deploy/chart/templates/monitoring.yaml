{{- $monitoring := (include "wasmlsm.values" . | fromYaml).monitoring }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: wasmlsm-agent
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $monitoring.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: wasmlsm-agent
  podMetricsEndpoints:
    - port: metrics
      # The labels namespace, pod and container must name the pod that was denied, not the agent's.
      honorLabels: true
{{- end }}
{{- if $monitoring.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: wasmlsm
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $monitoring.labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: wasmlsm-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) (default dict $monitoring.labels) (dict "grafana_dashboard" "1") | toJson }}
data:
  wasmlsm.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
