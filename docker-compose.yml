# `docker compose up` trains what is missing, serves it, and scores it. docs/containers.md has the variables.
# It needs Docker Engine 23 and Compose 2.17, or later ones.
name: actserve

x-container: &container
  user: &user ${ACTSERVE_USER:-10001:10001}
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
    TORCH_INDEX: ${ACTSERVE_TORCH_INDEX-https://download.pytorch.org/whl/cpu}

x-code: &code
  type: bind
  source: ${ACTSERVE_CODE:-./examples/own_environment}
  target: /code

x-log: &log ${ACTSERVE_DECISION_LOG:-decisions}:/decisions:ro

# Hands ACTSERVE_USER our own volume, and a folder of the host if it is as Docker has just created it: empty, and root's.
x-owner: &owner
  <<: *container
  build: { context: ., target: server }
  user: "0:0"
  cap_add: [CHOWN]
  network_mode: none
  environment: { OWNER: *user }
  entrypoint: [sh, -ec]
  command:
    - |
      find /volume -ignore_readdir_race ! -user "$${OWNER%:*}" -exec chown --no-dereference "$$OWNER" {} +
      find /folder -maxdepth 0 -empty -user 0 -exec chown "$$OWNER" {} +

x-trainer: &trainer
  <<: *container
  build: { <<: *build-with-code, target: trainer }
  environment:
    ACTSERVE_USER: *user
    ACTSERVE_WORK_DIR: /models # also the checkpoints of a run that publishes to a bucket
  volumes: ["${ACTSERVE_STORE:-models}:/models", *code, *log]
  stop_grace_period: 60s # to score and publish the best policy so far
  depends_on:
    store-owner: { condition: service_completed_successfully }

x-client: &client
  <<: *container
  build: { <<: *build-with-code, target: client }
  environment:
    ACTSERVE_SERVER: server:50051
    ACTSERVE_PLAINTEXT: "true"
    ACTSERVE_TOKEN:
    ACTSERVE_ENV:
    ACTSERVE_USER: *user
    ACTSERVE_MODELS: /models # for a report's training curves
  volumes: ["${ACTSERVE_STORE:-models}:/models:ro", *code, *log]

# No server may depend on a service that trains: Compose would train before every use of it, and take it down meanwhile.
x-server: &server
  <<: *container
  build: { context: ., target: server }
  command: [serve, --address, "0.0.0.0:50051", --http-address, "0.0.0.0:50080", --metrics-address, "0.0.0.0:9090"]
  environment:
    ACTSERVE_TOKEN:
    ACTSERVE_WORKERS:
    ACTSERVE_DECISIONS: ${ACTSERVE_DECISION_LOG:+/decisions}
    ACTSERVE_DECISIONS_PERCENT:
    ACTSERVE_DECISIONS_MAX_DAYS:
  volumes: ["${ACTSERVE_STORE:-models}:/models:ro", "${ACTSERVE_DECISION_LOG:-decisions}:/decisions"]
  restart: unless-stopped
  healthcheck:
    # Healthy is ready or, while the store has no release to serve, listening. The first training may take hours.
    # The metrics port never has TLS, and a shell starts far sooner than Python.
    test:
      - CMD
      - bash
      - -c
      - |
        passes() { exec 3<>/dev/tcp/127.0.0.1/9090 && printf "GET $$1 HTTP/1.0\r\n\r\n" >&3 && grep -q "^200 OK" <&3; }
        passes /ready || { ! compgen -G "/models/*/releases/*.json" && passes /live && : </dev/tcp/127.0.0.1/50051; }
    interval: 10s
    timeout: 15s
    start_period: 30s
  depends_on:
    store-owner: { condition: service_completed_successfully }
    log-owner: { condition: service_completed_successfully }

services:
  store-owner:
    <<: *owner
    volumes: ["models:/volume", "${ACTSERVE_STORE:-models}:/folder"]

  log-owner:
    <<: *owner
    volumes: ["decisions:/volume", "${ACTSERVE_DECISION_LOG:-decisions}:/folder"]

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

  # For `docker compose run`. With no replicas, rather than a profile, `up --build` still rebuilds its image.
  eval:
    <<: *client
    command: [eval, --trained, sarsa, CliffWalking-v1, --trained, "${ACTSERVE_ALGORITHM:-a2c}", "${ACTSERVE_ENV:-CartPole-v1}"]
    deploy: { replicas: 0 }
    depends_on:
      server: { condition: service_healthy }

  # The last step of a plain `up`.
  score:
    <<: *client
    command:
      - eval
      - --wait-for=/models
      - --trained
      - sarsa
      - CliffWalking-v1
      - --trained
      - ${ACTSERVE_ALGORITHM:-a2c}
      - ${ACTSERVE_ENV:-CartPole-v1}
    depends_on:
      sarsa: { condition: service_completed_successfully }
      trainer: { condition: service_completed_successfully }
      server: { condition: service_started }

  # Never runs. `up --wait` takes a service's exit for a failure, unless another service waits for that exit.
  scored:
    <<: *container
    build: { context: ., target: server }
    deploy: { replicas: 0 }
    depends_on:
      score: { condition: service_completed_successfully }

  # `docker compose up learner` starts these two: a simulator that calls the server trains the policy.
  learning-server:
    <<: *server
    profiles: [learning]
    environment:
      ACTSERVE_TOKEN:
      ACTSERVE_WORKERS:
      ACTSERVE_DECISIONS: /decisions
      ACTSERVE_DECISIONS_FLUSH: "0.1"
      ACTSERVE_DECISIONS_MAX_DAYS:
    ports:
      - 127.0.0.1:${ACTSERVE_LEARNING_GRPC_PORT:-50053}:50051
      - 127.0.0.1:${ACTSERVE_LEARNING_HTTP_PORT:-50081}:50080

  learner:
    <<: *trainer
    profiles: [learning]
    # It resumes after a crash, three times. A restart policy would also repeat a refusal, which has status 2.
    entrypoint:
      - sh
      - -c
      - |
        trap 'kill $$!; wait $$!; exit $$?' INT TERM
        for attempt in 1 2 3 4; do
          actserve "$$@" &
          wait $$!
          status=$$?
          case $$status in 0 | 2) break ;; esac
        done
        exit $$status
      - learner
    command:
      - train
      - ${ACTSERVE_ALGORITHM:-sarsa}
      - --follow
      - --decisions=/decisions
      - --name=${ACTSERVE_NAME:-greenhouse}
      - --observation-space=${ACTSERVE_OBSERVATION_SPACE:-MultiDiscrete([12, 2])}
      - --action-space=${ACTSERVE_ACTION_SPACE:-Discrete(3)}
    depends_on:
      learning-server: { condition: service_started }

  # `docker compose up server follower watch`, with ACTSERVE_DECISION_LOG set: a live policy goes on learning.
  # The follower puts each new version on trial, and only `watch` changes what is live.
  follower:
    <<: *trainer
    profiles: [canaries]
    command:
      - train
      - ${ACTSERVE_FOLLOWER_ALGORITHM:-ppo}
      - --follow
      - --decisions=/decisions
      - --name=${ACTSERVE_NAME:-cartpole-a2c}
      - --canary=${ACTSERVE_CANARY_PERCENT:-10}
      - --metrics-address=0.0.0.0:9090
    restart: unless-stopped

  watch:
    <<: *container
    profiles: [canaries]
    build: { <<: *build-with-code, target: client }
    command: >-
      watch ${ACTSERVE_NAME:-cartpole-a2c} --models=/models --decisions=/decisions --metrics-address=0.0.0.0:9090
      ${ACTSERVE_WATCH_OPTIONS:-}
    environment: { ACTSERVE_USER: *user }
    volumes: ["${ACTSERVE_STORE:-models}:/models", *log]
    restart: unless-stopped
    depends_on:
      store-owner: { condition: service_completed_successfully }
      log-owner: { condition: service_completed_successfully }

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
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro

volumes:
  models:
  decisions:
