# Prometheus alert rules. The scrape job is named tenserve, and the thresholds are starting points.
groups:
  - name: tenserve
    rules:
      - alert: TenserveDown
        expr: up{job="tenserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The server is down, or Prometheus lacks its API key.

      - alert: TenserveInternalErrors
        expr: increase(tenserve_refusals_total{reason="internal"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has answered with internal errors"
          description: Its log has a traceback for each.

      - alert: TenserveSheddingLoad
        expr: |
          sum by (model) (rate(tenserve_requests_total{outcome=~"overloaded|timeout"}[5m]))
            / sum by (model) (rate(tenserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} refuses or times out {{ $value | humanizePercentage }} of requests"
          description: Add replicas, or send less.

      - alert: TenserveLongQueue
        expr: |
          histogram_quantile(0.95,
            sum by (model, le) (rate(tenserve_queue_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.model }} wait {{ $value | humanizeDuration }} to run"
          description: That is the 95th percentile. The server sheds load near --max-queue-ms.

      - alert: TenserveModelNotServed
        expr: max by (instance, model) (tenserve_model_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves no version of {{ $labels.model }}"
          description: It failed to load or was unloaded. The repository's index gives the reason.

      - alert: TenserveModelStale
        expr: tenserve_model_stale == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The newest file of {{ $labels.model }} failed to load on {{ $labels.instance }}"
          description: The earlier model still answers, but only until the server restarts.

      - alert: TenserveNearFileLimit
        expr: process_open_fds{job="tenserve"} / process_max_fds{job="tenserve"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its limit of open files"
          description: Each connection takes one.
