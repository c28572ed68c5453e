# Prometheus alert rules. docs/on-call.md says what to do about each, and alerts.test.yml has their tests.
groups:
  - name: actserve-serving
    rules:
      - alert: ActserveNoServerReady
        expr: (sum(actserve_ready_workers) or vector(0)) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No server is ready to answer calls.

      - alert: ActserveTargetDown
        expr: up{job="actserve"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer on its metrics port."

      - alert: ActserveCallsFailing
        expr: |
          sum(rate(actserve_calls_total{status!~"OK|CANCELLED|INVALID_ARGUMENT|NOT_FOUND|UNAUTHENTICATED|UNIMPLEMENTED"}[5m]))
            / sum(rate(actserve_calls_total[5m])) > 0.01
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls fail on the server's side."

      - alert: ActserveCallsRejected
        expr: |
          sum(rate(actserve_calls_total{status=~"INVALID_ARGUMENT|NOT_FOUND|UNAUTHENTICATED|UNIMPLEMENTED"}[5m]))
            / sum(rate(actserve_calls_total[5m])) > 0.05
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls are wrong in themselves."

      - alert: ActserveWorkersRestarting
        expr: sum by (instance) (increase(actserve_worker_restarts_total[30m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A worker of {{ $labels.instance }} died or froze, and was replaced.

      - alert: ActservePortRestarted
        expr: sum by (instance) (increase(actserve_listener_restarts_total[30m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A port of {{ $labels.instance }} stopped accepting connections, and was opened again.

      - alert: ActserveMemoryNearBudget
        expr: avg_over_time(actserve_held_bytes[5m]) / actserve_memory_budget_bytes > 0.8
        labels: { severity: warning }
        annotations:
          summary: Calls hold {{ $value | humanizePercentage }} of the memory budget of {{ $labels.instance }}.

      - alert: ActserveStoreUnreachable
        expr: sum(actserve_store_unreachable) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Servers cannot read the store, and answer from memory.

      - alert: ActserveReleaseNotServed
        expr: sum by (policy) (actserve_stale_workers) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The newest release of {{ $labels.policy }} is not in force on every server.

      - alert: ActserveLoadFailed
        expr: sum(increase(actserve_load_failures_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A version did not load.

  - name: actserve-log
    rules:
      - alert: ActserveLogFailing
        expr: sum by (kind) (actserve_log_failing) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Servers cannot write {{ $labels.kind }} to the decision log.

      - alert: ActserveLogDropping
        expr: sum by (policy, kind) (increase(actserve_log_dropped_total[15m])) > 0
        labels: { severity: critical }
        annotations:
          summary: The decision log has lost {{ $labels.kind }} of {{ $labels.policy }}.

      # Rewards may be rare, so silence counts only once the day before says that 20 should have come.
      - alert: ActserveRewardsStopped
        expr: |
          sum by (policy) (increase(actserve_decisions_total[1h]))
            * sum by (policy) (increase(actserve_rewards_total[1d] offset 1h))
            / (sum by (policy) (increase(actserve_decisions_total[1d] offset 1h)) > 0) > 20
          unless sum by (policy) (increase(actserve_rewards_total[1h])) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.policy }} makes decisions, but has had no reward for an hour."

  - name: actserve-watch
    rules:
      # A container or pod that has stopped is no longer a target, so `up` does not show it.
      - alert: ActserveWatchGone
        expr: |
          group by (policy) (last_over_time(actserve_watch_looks_total[1d]))
            unless group by (policy) (actserve_watch_looks_total)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Nothing judges the canaries of {{ $labels.policy }} any more.

      - alert: ActserveWatchFailing
        expr: min by (policy) (actserve_watch_failing) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The watch of {{ $labels.policy }} fails, so a worse canary would stay.

      - alert: ActserveWatchStalled
        expr: time() - max by (policy) (actserve_watch_last_look_timestamp_seconds) > 3600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The watch of {{ $labels.policy }} has not finished a look for an hour.

      - alert: ActserveWatchBlocked
        expr: max by (policy) (actserve_watch_blocked) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The log of {{ $labels.policy }} does not fit its reward rules, or its rewards have stopped.

      - alert: ActserveCanaryWithdrawn
        expr: sum by (policy) (increase(actserve_watch_releases_total{change="withdraw"}[1h])) > 0
        labels: { severity: info }
        annotations:
          summary: A canary of {{ $labels.policy }} was withdrawn.

  - name: actserve-follower
    rules:
      - alert: ActserveFollowerGone
        expr: |
          group by (policy) (last_over_time(actserve_follower_steps_total[1d]))
            unless group by (policy) (actserve_follower_steps_total)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The follower of {{ $labels.policy }} is no longer running.

      - alert: ActserveFollowerFailing
        expr: max by (policy) (actserve_follower_failing) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The follower of {{ $labels.policy }} cannot read the log or write to the store.

      - alert: ActserveFollowerPaused
        expr: max by (policy) (actserve_follower_paused) == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The follower of {{ $labels.policy }} has paused its releases.

      - alert: ActserveFollowerLeavingOut
        expr: |
          sum by (policy) (increase(actserve_follower_left_out_total{reason!="stray_rewards"}[1h])) > 20
            and sum by (policy) (increase(actserve_follower_left_out_total{reason!="stray_rewards"}[1h]))
              > sum by (policy) (increase(actserve_follower_episodes_total[1h]))
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The follower of {{ $labels.policy }} leaves out more episodes than it learns from.
