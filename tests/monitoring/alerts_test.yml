# Unit tests for alerts.yml, which `promtool test rules` runs.
rule_files: [../../docker/monitoring/alerts.yml]
evaluation_interval: 1m

tests:
  - name: truncation rises from 1% to 10%, and then decreases
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="complete"}
        values: 0+99x120 11970+90x39 15579+99x39
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="output_truncated"}
        values: 0+1x120 130+10x39 521+1x39
    alert_rule_test:
      - {alertname: FinishGuardTruncationRose, eval_time: 120m, exp_alerts: []}
      - {alertname: FinishGuardTruncationRose, eval_time: 128m, exp_alerts: []}
      - alertname: FinishGuardTruncationRose
        eval_time: 145m
        exp_alerts:
          - exp_labels: {job: guard, upstream: primary, severity: warning, symptom: truncated}
            exp_annotations:
              summary: 10% of attempts on primary are truncated at a token limit.
              advice: The cause label of finish_guard_truncations_total names the limit.
      - {alertname: FinishGuardFilteringRose, eval_time: 145m, exp_alerts: []}
      - {alertname: FinishGuardTruncationRose, eval_time: 180m, exp_alerts: []}

  - name: a constant truncation rate of 10% fires no alert
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="complete"}
        values: 0+90x180
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="output_truncated"}
        values: 0+10x180
    alert_rule_test:
      - {alertname: FinishGuardTruncationRose, eval_time: 60m, exp_alerts: []}
      - {alertname: FinishGuardTruncationRose, eval_time: 180m, exp_alerts: []}

  - name: without history, the minimum rate is the threshold
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="complete"}
        values: 0+90x30
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="output_truncated"}
        values: 0+10x30
    alert_rule_test:
      - alertname: FinishGuardTruncationRose
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: guard, upstream: primary, severity: warning, symptom: truncated}
            exp_annotations:
              summary: 10% of attempts on primary are truncated at a token limit.
              advice: The cause label of finish_guard_truncations_total names the limit.

  - name: an increase below the minimum rate fires no alert
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="complete"}
        values: 0+100x180
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="output_truncated"}
        values: 0x120 1+1x59
    alert_rule_test:
      - {alertname: FinishGuardTruncationRose, eval_time: 145m, exp_alerts: []}

  - name: two truncations at a low request rate fire no alert
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="complete"}
        values: 0+1x180
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="output_truncated"}
        values: 0x120 2x59
    alert_rule_test:
      - {alertname: FinishGuardTruncationRose, eval_time: 134m, exp_alerts: []}

  - name: new content filtering fires an alert
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="complete"}
        values: 0+100x120 12090+90x59
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="content_filter"}
        values: 0x120 10+10x59
    alert_rule_test:
      - {alertname: FinishGuardFilteringRose, eval_time: 120m, exp_alerts: []}
      - alertname: FinishGuardFilteringRose
        eval_time: 145m
        exp_alerts:
          - exp_labels: {job: guard, upstream: primary, severity: warning, symptom: filtered}
            exp_annotations:
              summary: 10% of attempts on primary are stopped by its content filter.
              advice: Look for a changed prompt, or a new system_fingerprint in the logs.

  - name: both interruption verdicts are summed
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="complete"}
        values: 0+100x120 12090+90x59
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="aborted"}
        values: 0x120 4+4x59
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="true", verdict="insufficient_system_resource"}
        values: 0x120 6+6x59
    alert_rule_test:
      - {alertname: FinishGuardInterruptionsRose, eval_time: 120m, exp_alerts: []}
      - alertname: FinishGuardInterruptionsRose
        eval_time: 145m
        exp_alerts:
          - exp_labels: {job: guard, upstream: primary, severity: warning, symptom: interrupted}
            exp_annotations:
              summary: 10% of attempts on primary are interrupted.
              advice: The upstream has insufficient capacity. Add a fallback to receive the retries.

  - name: the rate of incomplete streams excludes non-streaming attempts
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="complete"}
        values: 0+5000x180
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="true", verdict="complete"}
        values: 0+100x120 12090+90x59
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="true", verdict="incomplete_response"}
        values: 0x120 10+10x59
    alert_rule_test:
      - {alertname: FinishGuardStreamsWithNoEnding, eval_time: 120m, exp_alerts: []}
      - alertname: FinishGuardStreamsWithNoEnding
        eval_time: 145m
        exp_alerts:
          - exp_labels: {job: guard, upstream: primary, severity: warning, symptom: no_ending}
            exp_annotations:
              summary: 10% of streams from primary are disconnected or time out.
              advice: Check the idle timeouts of every gateway and firewall between the proxy and the upstream.

  - name: a counter reset fires no alert
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="complete"}
        values: 0+100x120 0+100x59
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="output_truncated"}
        values: 0+1x120 0+1x59
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="unknown_finish_reason"}
        values: 0+0x120 0x59
    alert_rule_test:
      - {alertname: FinishGuardTruncationRose, eval_time: 135m, exp_alerts: []}
      - {alertname: FinishGuardUnknownFinishReason, eval_time: 125m, exp_alerts: []}

  - name: one unknown finish reason fires an alert
    interval: 1m
    input_series:
      - series: finish_guard_attempt_verdicts_total{job="guard", upstream="primary", stream="false", verdict="unknown_finish_reason"}
        values: 0x10 1x30
    alert_rule_test:
      - {alertname: FinishGuardUnknownFinishReason, eval_time: 10m, exp_alerts: []}
      - alertname: FinishGuardUnknownFinishReason
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: guard, upstream: primary, severity: warning}
            exp_annotations:
              summary: primary sent a finish reason that finish-guard does not know.
              advice: Read finish_reason in the logs. If it means stop, add it to upstream.accept_reasons.
      - {alertname: FinishGuardUnknownFinishReason, eval_time: 30m, exp_alerts: []}

  - name: an exhausted retry budget fires an alert
    interval: 1m
    input_series:
      - series: finish_guard_gave_up_total{job="guard", because="budget"}
        values: 0x10 5+5x20
    alert_rule_test:
      - {alertname: FinishGuardRetryBudgetSpent, eval_time: 12m, exp_alerts: []}
      - alertname: FinishGuardRetryBudgetSpent
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: guard, severity: critical}
            exp_annotations:
              summary: So many attempts fail that the retry budget is exhausted.
              advice: The upstream is probably down. finish_guard_attempts_total shows its statuses and transport errors.

  - name: high memory use fires an alert
    interval: 1m
    input_series:
      - series: finish_guard_held_bytes{job="guard", instance="a"}
        values: 500x10 900x20
      - series: finish_guard_max_held_bytes{job="guard", instance="a"}
        values: 1000x31
    alert_rule_test:
      - {alertname: FinishGuardMemoryNearlyFull, eval_time: 12m, exp_alerts: []}
      - alertname: FinishGuardMemoryNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: guard, instance: a, severity: warning}
            exp_annotations:
              summary: a uses 90% of server.max_held_bytes.
              advice: At the limit, requests get 503 overloaded. Raise the limit or add a replica.
