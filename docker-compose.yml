# `docker compose up` trains what is missing, serves it, and evaluates it. docs/containers.md has the variables.
name: actserve

x-container: &container
  user: ${ACTSERVE_USER:-10001:10001}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-build-with-code: &build-with-code
  context: .
  additional_contexts:
    code: ${ACTSERVE_CODE:-./examples/own_environment}
  args:
    TORCH_INDEX: ${ACTSERVE_TORCH_INDEX:-}

x-code: &code
  type: bind
  source: ${ACTSERVE_CODE:-./examples/own_environment}
  target: /code
  read_only: true

x-trainer: &trainer
  <<: *container
  build: { <<: *build-with-code, target: trainer }
  volumes: ["${ACTSERVE_STORE:-models}:/models", *code]
  stop_grace_period: 60s # to score and publish the best policy so far

x-server: &server
  <<: *container
  build: { context: ., target: server }
  command: [serve, --address, "0.0.0.0:50051", --http-address, "0.0.0.0:50080", --metrics-address, "0.0.0.0:9090"]
  environment: [ACTSERVE_TOKEN, ACTSERVE_WORKERS]
  volumes: ["${ACTSERVE_STORE:-models}:/models:ro"]
  restart: unless-stopped
  healthcheck:
    test: [CMD, actserve, health, --server, "127.0.0.1:50051"]
    interval: 10s
    timeout: 15s
    start_period: 30s
  depends_on:
    sarsa: { condition: service_completed_successfully }
    trainer: { condition: service_completed_successfully }

services:
  sarsa:
    <<: *trainer
    command: [train, sarsa, CliffWalking-v1, --if-missing, --resume, --promote]

  trainer:
    <<: *trainer
    command: [train, "${ACTSERVE_ALGORITHM:-a2c}", "${ACTSERVE_ENV:-CartPole-v1}", --if-missing, --resume, --promote]

  server:
    <<: *server
    ports:
      - 127.0.0.1:${ACTSERVE_GRPC_PORT:-50051}:50051
      - 127.0.0.1:${ACTSERVE_HTTP_PORT:-50080}:50080

  eval:
    <<: *container
    build: { <<: *build-with-code, target: client }
    command: [eval]
    environment: [ACTSERVE_SERVER=server:50051, ACTSERVE_PLAINTEXT=true, ACTSERVE_TOKEN, ACTSERVE_ENV]
    volumes: [*code]
    depends_on:
      server: { condition: service_healthy }

  replica:
    <<: *server
    profiles: [replicas]
    deploy: { replicas: 3 }

  proxy:
    image: haproxy:3.2-alpine
    profiles: [replicas]
    restart: unless-stopped
    ports: ["127.0.0.1:${ACTSERVE_PROXY_PORT:-50052}:50051"]
    volumes: ["./deploy/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    depends_on:
      replica: { condition: service_healthy }

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [replicas]
    restart: unless-stopped
    ports: ["127.0.0.1:${ACTSERVE_PROMETHEUS_PORT:-9090}:9090"]
    volumes: ["./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro"]

volumes:
  models:
