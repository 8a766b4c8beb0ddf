# Prometheus rules for finish-guard. List this file under rule_files.
#
# The rules count attempts, so they include errors that were retried, and they work with enforce = false.
# Each workload has its own baseline error rate, so the first four alerts detect an increase: at least 5 errors in
# 15 minutes, a rate above a fixed minimum, and more than twice the previous day's rate, if there is one.
groups:
  - name: finish-guard
    rules:
      - record: finish_guard:attempts:increase15m
        expr: |
          sum by (job, upstream, stream, verdict) (
            increase(finish_guard_attempt_verdicts_total{verdict!~"unchecked|client_left"}[15m])
          )

      - record: finish_guard:symptoms:increase15m
        expr: sum by (job, upstream) (finish_guard:attempts:increase15m{verdict="output_truncated"})
        labels: {symptom: truncated}
      - record: finish_guard:symptoms:increase15m
        expr: sum by (job, upstream) (finish_guard:attempts:increase15m{verdict="content_filter"})
        labels: {symptom: filtered}
      - record: finish_guard:symptoms:increase15m
        expr: sum by (job, upstream) (finish_guard:attempts:increase15m{verdict=~"aborted|insufficient_system_resource"})
        labels: {symptom: interrupted}
      - record: finish_guard:symptoms:increase15m
        expr: |
          sum by (job, upstream) (
            finish_guard:attempts:increase15m{stream="true", verdict=~"incomplete_response|upstream_timeout"}
          )
        labels: {symptom: no_ending}

      # The denominator is streaming attempts for no_ending, and all attempts for the other symptoms.
      - record: finish_guard:symptoms:share15m
        expr: |
          finish_guard:symptoms:increase15m{symptom!="no_ending"}
            / on (job, upstream) group_left () (sum by (job, upstream) (finish_guard:attempts:increase15m) > 0)
          or finish_guard:symptoms:increase15m{symptom="no_ending"}
            / on (job, upstream) group_left ()
              (sum by (job, upstream) (finish_guard:attempts:increase15m{stream="true"}) > 0)

      - record: finish_guard:symptoms:shifted_share15m
        expr: |
          finish_guard:symptoms:share15m and finish_guard:symptoms:increase15m >= 5
          unless finish_guard:symptoms:share15m <= 2 * avg_over_time(finish_guard:symptoms:share15m[1d] offset 30m)

      - alert: FinishGuardTruncationRose
        expr: finish_guard:symptoms:shifted_share15m{symptom="truncated"} > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts on {{ $labels.upstream }} are truncated at a token limit."
          advice: The cause label of finish_guard_truncations_total names the limit.

      - alert: FinishGuardFilteringRose
        expr: finish_guard:symptoms:shifted_share15m{symptom="filtered"} > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts on {{ $labels.upstream }} are stopped by its content filter."
          advice: Look for a changed prompt, or a new system_fingerprint in the logs.

      - alert: FinishGuardInterruptionsRose
        expr: finish_guard:symptoms:shifted_share15m{symptom="interrupted"} > 0.02
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of attempts on {{ $labels.upstream }} are interrupted."
          advice: The upstream has insufficient capacity. Add a fallback to receive the retries.

      - alert: FinishGuardStreamsWithNoEnding
        expr: finish_guard:symptoms:shifted_share15m{symptom="no_ending"} > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of streams from {{ $labels.upstream }} are disconnected or time out."
          advice: Check the idle timeouts of every gateway and firewall between the proxy and the upstream.

      # A single occurrence fires this alert, because it means that the upstream's API has changed.
      - alert: FinishGuardUnknownFinishReason
        expr: sum by (job, upstream) (finish_guard:attempts:increase15m{verdict="unknown_finish_reason"}) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.upstream }} sent a finish reason that finish-guard does not know."
          advice: Read finish_reason in the logs. If it means stop, add it to upstream.accept_reasons.

      - alert: FinishGuardRetryBudgetSpent
        expr: sum by (job) (increase(finish_guard_gave_up_total{because="budget"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: So many attempts fail that the retry budget is exhausted.
          advice: The upstream is probably down. finish_guard_attempts_total shows its statuses and transport errors.

      - alert: FinishGuardMemoryNearlyFull
        expr: finish_guard_held_bytes / finish_guard_max_held_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of server.max_held_bytes."
          advice: At the limit, requests get 503 overloaded. Raise the limit or add a replica.
