# Balances each gRPC call over the replicas that are ready, which are the addresses of the name "replica".
# Run it as: envoy -c envoy.yaml
static_resources:
  listeners:
    - name: grpc
      address:
        socket_address: {address: 0.0.0.0, port_value: 50051}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: actserve
                # Each open episode is a stream, which can be idle for as long as a step takes.
                http2_protocol_options: {max_concurrent_streams: 8192}
                stream_idle_timeout: 3600s
                route_config:
                  virtual_hosts:
                    - name: actserve
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: replicas
                            # Callers have deadlines of their own. Envoy's would end every episode after 15 s.
                            timeout: 0s
                            # Every call is safe to repeat, so one that a dying replica drops goes to another.
                            retry_policy:
                              retry_on: connect-failure,refused-stream,reset
                              num_retries: 3
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: replicas
      type: STRICT_DNS
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 1s
      # A server closes a connection on which 200 calls were cancelled within 10 s. Without this line all callers share
      # a few connections, and one that exits with many open episodes ends the streams of all the others.
      connection_pool_per_downstream_connection: true
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # Shorter than the 75 s after which a server closes an idle connection.
          common_http_protocol_options: {idle_timeout: 60s}
          explicit_http_config:
            http2_protocol_options: {max_concurrent_streams: 8192}
      # The servers have their own limits. Envoy's would allow 1,024 episodes in all, and 3 retries at a time.
      circuit_breakers:
        thresholds:
          - {max_connections: 65536, max_pending_requests: 65536, max_requests: 1048576, max_retries: 65536}
      # A stopping replica is not ready for --drain seconds (0.5) before it closes: check more often than that.
      health_checks:
        - timeout: 3s
          interval: 0.2s
          no_traffic_interval: 0.2s
          unhealthy_threshold: 1
          healthy_threshold: 1
          http_health_check: {path: /ready}
      load_assignment:
        cluster_name: replicas
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: replica, port_value: 50051}
                  health_check_config: {port_value: 9090}
