# promtool test rules deploy/alerts.test.yml
# Each case lists every alert that fires at a time, so it also shows that the others stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a start with no server, and then one that is not ready
    interval: 1m
    input_series:
      - { series: 'actserve_ready_workers{instance="a"}', values: _x5 0x5 1x10 }
      - { series: 'up{job="actserve", instance="b"}', values: 1x11 0x10 }
    promql_expr_test:
      - { expr: &firing 'count by (alertname, policy) (ALERTS{alertstate="firing"})', eval_time: 1m, exp_samples: [] }
      - { expr: *firing, eval_time: 4m, exp_samples: [{ labels: '{alertname="ActserveNoServerReady"}', value: 1 }] }
      - { expr: *firing, eval_time: 9m, exp_samples: [{ labels: '{alertname="ActserveNoServerReady"}', value: 1 }] }
      - { expr: *firing, eval_time: 14m, exp_samples: [] }
      - { expr: *firing, eval_time: 18m, exp_samples: [{ labels: '{alertname="ActserveTargetDown"}', value: 1 }] }

  - name: a few failed calls are quiet, a short burst too, and many are not
    interval: 1m
    input_series:
      - &ready { series: actserve_ready_workers, values: 1x400 }
      - { series: 'actserve_calls_total{policy="p", status="OK"}', values: 0+1000x90 }
      - { series: 'actserve_calls_total{status="CANCELLED"}', values: 0+50x90 }
      - { series: 'actserve_calls_total{status="RESOURCE_EXHAUSTED"}', values: 0+5x19 500+5x19 600+50x19 1550x30 }
      - { series: 'actserve_calls_total{status="INVALID_ARGUMENT"}', values: 0+20x59 1200+100x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 19m, exp_samples: [] }
      - { expr: *firing, eval_time: 23m, exp_samples: [] }
      - { expr: *firing, eval_time: 55m, exp_samples: [{ labels: '{alertname="ActserveCallsFailing"}', value: 1 }] }
      - { expr: *firing, eval_time: 85m, exp_samples: [{ labels: '{alertname="ActserveCallsRejected"}', value: 1 }] }

  - name: a server's own faults fire, and end once it has been restarted
    interval: 1m
    input_series:
      - *ready
      - { series: 'actserve_worker_restarts_total{instance="a"}', values: 0x9 1x9 0x50 }
      - { series: 'actserve_listener_restarts_total{instance="a"}', values: 0x9 1x9 0x50 }
      - { series: actserve_held_bytes, values: 10x7 100 10 90x9 10x50 }
      - { series: actserve_memory_budget_bytes, values: 100x70 }
      - { series: actserve_load_failures_total, values: 0x9 1x9 0x50 }
      - { series: actserve_store_unreachable, values: 0x9 1x9 0x50 }
      - { series: 'actserve_stale_workers{policy="p"}', values: 0x9 2x9 0x50 }
      - { series: 'actserve_log_failing{kind="rewards"}', values: 0x9 1x9 0x50 }
      - { series: 'actserve_log_dropped_total{policy="p", kind="rewards"}', values: 0x9 1x9 0x50 }
    promql_expr_test:
      - { expr: *firing, eval_time: 9m, exp_samples: [] }
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - { labels: '{alertname="ActserveWorkersRestarting"}', value: 1 }
          - { labels: '{alertname="ActservePortRestarted"}', value: 1 }
          - { labels: '{alertname="ActserveMemoryNearBudget"}', value: 1 }
          - { labels: '{alertname="ActserveLoadFailed"}', value: 1 }
          - { labels: '{alertname="ActserveStoreUnreachable"}', value: 1 }
          - { labels: '{alertname="ActserveReleaseNotServed", policy="p"}', value: 1 }
          - { labels: '{alertname="ActserveLogFailing"}', value: 1 }
          - { labels: '{alertname="ActserveLogDropping", policy="p"}', value: 1 }
      - { expr: *firing, eval_time: 41m, exp_samples: [] }

  - name: rewards that stop fire, unlike rare ones, none at all, a quiet night, or ones that lose their version
    interval: 1m
    input_series:
      - *ready
      - { series: 'actserve_decisions_total{policy="stopped", version="1"}', values: 0+100x400 }
      - { series: 'actserve_rewards_total{policy="stopped", version="1"}', values: 0+1x299 300x100 }
      - { series: 'actserve_decisions_total{policy="rare", version="1"}', values: 0+100x400 }
      - { series: 'actserve_rewards_total{policy="rare", version="1"}', values: 0x99 1x99 2x200 }
      - { series: 'actserve_decisions_total{policy="never", version="1"}', values: 0+100x400 }
      - { series: 'actserve_rewards_total{policy="never", version="1"}', values: 0x400 }
      - { series: 'actserve_decisions_total{policy="night", version="1"}', values: 0+100x299 30000+1x100 }
      - { series: 'actserve_rewards_total{policy="night", version="1"}', values: 0+1x299 300x100 }
      - { series: 'actserve_decisions_total{policy="late", version="1"}', values: 0+100x400 }
      - { series: 'actserve_rewards_total{policy="late", version="1"}', values: 0+1x299 300x100 }
      - { series: 'actserve_rewards_total{policy="late", version=""}', values: 0x299 0+1x100 }
    promql_expr_test:
      - { expr: *firing, eval_time: 350m, exp_samples: [] }
      - expr: *firing
        eval_time: 370m
        exp_samples: [{ labels: '{alertname="ActserveRewardsStopped", policy="stopped"}', value: 1 }]

  - name: a watch or a follower that has gone fires, unlike one that has moved
    interval: 1m
    input_series:
      - *ready
      - { series: 'actserve_watch_looks_total{policy="gone", instance="a"}', values: 0+1x10 stale }
      - { series: 'actserve_watch_looks_total{policy="moved", instance="a"}', values: 0+1x10 stale }
      - { series: 'actserve_watch_looks_total{policy="moved", instance="b"}', values: _x14 0+1x30 }
      - { series: 'actserve_follower_steps_total{policy="gone", instance="a"}', values: 0+1x10 stale }
      - { series: 'actserve_follower_steps_total{policy="moved", instance="a"}', values: 0+1x10 stale }
      - { series: 'actserve_follower_steps_total{policy="moved", instance="b"}', values: _x14 0+1x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 13m, exp_samples: [] }
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="ActserveWatchGone", policy="gone"}', value: 1 }
          - { labels: '{alertname="ActserveFollowerGone", policy="gone"}', value: 1 }

  - name: a watch's faults fire, unless a second watch does the work, and a promotion is no fault
    interval: 1m
    input_series:
      - *ready
      - { series: 'actserve_watch_failing{policy="p"}', values: 0x59 1x30 }
      - { series: 'actserve_watch_blocked{policy="p"}', values: 0x59 1x30 }
      - { series: 'actserve_watch_last_look_timestamp_seconds{policy="p"}', values: 0x90 }
      - { series: 'actserve_watch_releases_total{policy="p", change="withdraw"}', values: 0x69 1x20 }
      - { series: 'actserve_watch_failing{policy="two", instance="a"}', values: 1x90 }
      - { series: 'actserve_watch_failing{policy="two", instance="b"}', values: 0x90 }
      - { series: 'actserve_watch_last_look_timestamp_seconds{policy="two", instance="a"}', values: 0x90 }
      - { series: 'actserve_watch_last_look_timestamp_seconds{policy="two", instance="b"}', values: 0+60x90 }
      - { series: 'actserve_watch_releases_total{policy="two", change="promote"}', values: 0x59 1x30 }
    promql_expr_test:
      - { expr: *firing, eval_time: 65m, exp_samples: [] }
      - expr: *firing
        eval_time: 75m
        exp_samples:
          - { labels: '{alertname="ActserveWatchFailing", policy="p"}', value: 1 }
          - { labels: '{alertname="ActserveWatchBlocked", policy="p"}', value: 1 }
          - { labels: '{alertname="ActserveWatchStalled", policy="p"}', value: 1 }
          - { labels: '{alertname="ActserveCanaryWithdrawn", policy="p"}', value: 1 }

  - name: a follower's faults fire, unlike a few episodes that it leaves out
    interval: 1m
    input_series:
      - *ready
      - { series: 'actserve_follower_failing{policy="p"}', values: 0x9 1x60 }
      - { series: 'actserve_follower_paused{policy="p"}', values: 0x9 1x60 }
      - { series: 'actserve_follower_episodes_total{policy="p"}', values: 0x70 }
      - { series: 'actserve_follower_left_out_total{policy="p", reason="a"}', values: 0+5x70 }
      - { series: 'actserve_follower_episodes_total{policy="few"}', values: 0+100x70 }
      - { series: 'actserve_follower_left_out_total{policy="few", reason="a"}', values: 0+5x70 }
      - { series: 'actserve_follower_episodes_total{policy="idle"}', values: 0x70 }
      - { series: 'actserve_follower_left_out_total{policy="idle", reason="a"}', values: 0 1x70 }
      - { series: 'actserve_follower_left_out_total{policy="idle", reason="stray_rewards"}', values: 0+5x70 }
    promql_expr_test:
      - { expr: *firing, eval_time: 15m, exp_samples: [] }
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - { labels: '{alertname="ActserveFollowerFailing", policy="p"}', value: 1 }
          - { labels: '{alertname="ActserveFollowerPaused", policy="p"}', value: 1 }
          - { labels: '{alertname="ActserveFollowerLeavingOut", policy="p"}', value: 1 }
