# Prometheus alerting rules for the metrics of wasmlsm-agent.
#
# A series first appears with the count of its first denials, which increase() would not see. Each
# expression therefore also counts the series that are new.
groups:
  - name: wasmlsm
    rules:
      - alert: WasmlsmDenials
        expr: >-
          sum by (namespace, pod, container, kind) (
            (wasmlsm_denials_total{verdict="denied"} unless last_over_time(wasmlsm_denials_total[1h] offset 10m))
            or increase(wasmlsm_denials_total{verdict="denied"}[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: The sandbox denies operations of {{ $labels.namespace }}/{{ $labels.pod }}.
          description: "`kubectl describe pod -n {{ $labels.namespace }} {{ $labels.pod }}` shows them, with the rule to add."
      - alert: WasmlsmEventsDropped
        expr: >-
          sum by (namespace, pod, container) (
            (wasmlsm_dropped_events_total unless last_over_time(wasmlsm_dropped_events_total[1h] offset 10m))
            or increase(wasmlsm_dropped_events_total[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: The audit log of {{ $labels.namespace }}/{{ $labels.pod }} is incomplete.
          description: The pod floods its log, or the node's disk is full. Its rules are still enforced.
      - alert: WasmlsmAgentDown
        expr: up{job=~"(.*/)?wasmlsm-agent"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The agent {{ $labels.instance }} does not answer.
          description: Its node reports no denials, and new pods may wait there.
