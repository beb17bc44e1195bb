# A unit test of the chart's alerting rules, for `promtool test rules`.
rule_files: [../../deploy/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      # One denial, with which the series appears in minute 5, and another in minute 30.
      - series: wasmlsm_denials_total{namespace="shop", pod="web", container="app", kind="fs", verdict="denied"}
        values: _x5 1x24 2x30
      - series: wasmlsm_denials_total{namespace="shop", pod="trial", container="app", kind="fs", verdict="would-deny"}
        values: 0+10x60
      - series: wasmlsm_dropped_events_total{namespace="shop", pod="web", container="app"}
        values: _x5 0x24 9x30
      - series: up{job="kube-system/wasmlsm-agent", instance="agent"}
        values: 1x40 0x20
      - series: up{job="other", instance="other"}
        values: 0x60
    promql_expr_test:
      - { expr: ALERTS, eval_time: 4m, exp_samples: [] }
      - expr: count by (alertname, pod) (ALERTS)
        eval_time: 6m
        exp_samples: [{ labels: '{alertname="WasmlsmDenials", pod="web"}', value: 1 }]
      - { expr: ALERTS, eval_time: 20m, exp_samples: [] }
      - expr: count by (alertname, pod) (ALERTS)
        eval_time: 32m
        exp_samples:
          - { labels: '{alertname="WasmlsmDenials", pod="web"}', value: 1 }
          - { labels: '{alertname="WasmlsmEventsDropped", pod="web"}', value: 1 }
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: [{ labels: '{alertname="WasmlsmAgentDown", instance="agent"}', value: 1 }]
