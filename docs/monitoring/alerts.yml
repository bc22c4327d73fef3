# Alert rules for Prometheus. The thresholds are a start: set them from what your service promises.
groups:
  - name: ottla
    rules:
      - alert: OttlaHandlerStuck
        expr: ottla_processor_longest_call_microseconds / 1e6 > 60
        labels: {severity: critical}
        annotations:
          summary: "A handler of {{ $labels.client_id }} has run for {{ $value | humanizeDuration }}"
          description: The processor's health names the record. Its partition is not committed past it.

      # A cluster stops listing a dead broker, and clients then stop dialling it. An instance knows
      # only of the brokers that it has seen in this window. If your cluster has a fixed size, put
      # that number in place of the maximum.
      - alert: OttlaBrokerDown
        expr: max_over_time(ottla_brokers[1d]) - ottla_brokers > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The cluster of {{ $labels.client_id }} lists {{ $value }} fewer brokers than before"

      - alert: OttlaBrokerUnreachable
        expr: >-
          (increase(ottla_broker_connection_failures_total[1m]) unless increase(ottla_broker_requests_total[1m]) != 0) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.client_id }} gets no answer from broker {{ $labels.broker }}"
          description: The client's log has the cause, under "connection failed".

      # This one also covers a client that has never got past its bootstrap addresses.
      - alert: OttlaClusterUnreachable
        expr: >-
          (increase(ottla_connection_failures_total[1m]) unless increase(ottla_requests_total[1m]) != 0) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.client_id }} gets no answer from any broker"

      - alert: OttlaRebalanceStorm
        expr: increase(ottla_rebalances_total[10m]) > 30
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.client_id }} got {{ $value | humanize }} assignments in ten minutes"
          description: Each line "partitions assigned" in the members' logs has the reason.

      - alert: OttlaConsumerLagging
        expr: max by (group, topic) (ottla_partition_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} is {{ $value | humanizeDuration }} behind in {{ $labels.topic }}"

      - alert: OttlaConsumerStalled
        expr: ottla_stalls > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.client_id }} cannot read a topic, join its group or commit"
          description: The client's log has the cause, under "the consumer is stalled".

      - alert: OttlaDependencyDown
        expr: ottla_processor_in_outage > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.client_id }} waits for its handler's dependency"

      - alert: OttlaDeadLetters
        expr: increase(ottla_processor_dead_letters_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.client_id }} has written dead letters"

      - alert: OttlaRecordsFailing
        expr: increase(ottla_records_failed_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.client_id }} could not write records"
