groups:
  - name: rigserve
    rules:
      - alert: RouterDown
        expr: up{job="rigserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The router does not answer, or refuses Prometheus's key."}
      - alert: NoReplica
        expr: rigserve_ready_replicas == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No replica of {{ $labels.model }} can generate. This also fires during a load."}
      - alert: ServerErrors
        expr: >-
          sum by (model) (rate(rigserve_requests_total{status=~"5.."}[10m]))
          / sum by (model) (rate(rigserve_requests_total[10m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of the requests for {{ $labels.model }} fail."}
      - alert: LongQueue
        expr: histogram_quantile(0.9, sum by (model, le) (rate(rigserve_queue_wait_seconds_bucket[10m]))) > 60
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in ten waits over a minute for {{ $labels.model }}."}
      - alert: Preemptions
        expr: increase(vllm:num_preemptions_total[15m]) > 5
        labels: {severity: warning}
        annotations: {summary: "Replica {{ $labels.replica }} runs out of KV room, and computes prompts again."}
      - alert: LowDraftAcceptance
        expr: >-
          rate(vllm:spec_decode_num_accepted_tokens_total[15m])
          / (rate(vllm:spec_decode_num_draft_tokens_total[15m]) > 1) < 0.4
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Replica {{ $labels.replica }} accepts under 40% of its drafts. Check the MTP weights."}
      - alert: KeyFileInvalid
        expr: rigserve_key_file_valid == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The key file cannot be read, so the earlier keys are still in force."}
      - alert: UsageNotRecorded
        expr: rigserve_usage_recorded == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The record of use cannot be written. Is the head's disk full?"}
      - alert: GpuHot
        expr: rigserve_gpu_temperature_celsius >= 85
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "GPU {{ $labels.gpu }} of {{ $labels.host }} is at {{ $value }} °C."}
      - alert: GpuUnreadable
        expr: rigserve_gpu_readable == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "NVML cannot read GPU {{ $labels.gpu }} of {{ $labels.host }}. See dmesg there."}
      - alert: GpuPowerLimitChanged
        expr: changes(rigserve_gpu_power_limit_watts[30m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The power limit of GPU {{ $labels.gpu }} of {{ $labels.host }} has changed."}
