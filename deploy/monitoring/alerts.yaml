groups:
  - name: scd-stream
    rules:
      - alert: ScdStreamDown
        expr: >-
          scd_stream_up == 0
          or (group by (dimension) (max_over_time(scd_stream_up[1d]))
          unless group by (dimension) (scd_stream_up))
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dimension }} has stopped in a worker, or has no worker. The log has the cause."
      - alert: ScdStreamShardHalted
        expr: sum by (dimension) (scd_stream_shards{state="halted"}) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dimension }} has a halted shard. `scd-stream status` says why."
      - alert: ScdStreamKafkaAway
        expr: max by (dimension) (scd_stream_kafka_up) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dimension }} cannot reach Kafka."
      - alert: ScdStreamShardsUnowned
        expr: >-
          group by (dimension) (scd_stream_up == 1)
          unless group by (dimension) (scd_stream_kafka_up)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dimension }} has workers, yet none owns shard 0. Kafka may be unavailable."
      - alert: ScdStreamNotReady
        expr: scd_stream_ready == 0 and scd_stream_up == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dimension }} has been starting or restoring for 30 minutes."
      - alert: ScdStreamLagging
        expr: max by (dimension, topic) (scd_stream_lag_seconds) > 300
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dimension }} is over 5 minutes behind on {{ $labels.topic }}."
      - alert: ScdStreamInvalidEvents
        expr: sum by (dimension) (increase(scd_stream_inputs_total{outcome="invalid"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dimension }} has invalid events. Its `invalid` topic has the reasons."
      - alert: ScdStreamInferredUnfilled
        expr: sum by (dimension) (scd_stream_unfilled_inferred_members) > 0
        for: 1d
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.dimension }} has had unfilled inferred members for a day."
      - alert: ScdStreamSnapshotOverdue
        expr: >-
          time() - max by (dimension) (scd_stream_last_good_snapshot_timestamp_seconds)
          > 2 * max by (dimension) (scd_stream_snapshot_interval_seconds)
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dimension }} has missed two snapshots, or their deletes were withheld."
      - alert: ScdStreamSnapshotDrift
        expr: max by (dimension) (scd_stream_last_good_snapshot_drifted_members) > 0
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.dimension }} differed from its source at the last snapshot."
      - alert: ScdStreamApplyDown
        expr: >-
          scd_stream_apply_ready == 0
          or (group by (dimension) (max_over_time(scd_stream_apply_ready[1d]))
          unless group by (dimension) (scd_stream_apply_ready))
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.dimension }} has no `apply` that is ready."
      - alert: ScdStreamApplyLagging
        expr: min by (dimension) (scd_stream_apply_lag_seconds) > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.dimension }} has a table that is over 5 minutes behind."
