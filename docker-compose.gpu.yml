# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
services:
  trainer:
    image: actserve-trainer-cuda # so that the image of a plain `up` is not taken for it
    pull_policy: build
    build:
      args: { EXTRAS: "trainer,cuda" }
    command:
      [train, "${ACTSERVE_ALGORITHM:-a2c}", "${ACTSERVE_ENV:-CartPole-v1}", --device, cuda, --if-missing, --resume, --promote]
    # torch.compile loads the libraries that it builds, which /tmp does not allow.
    tmpfs: ["/compiled:exec,mode=1777"]
    environment:
      TORCHINDUCTOR_CACHE_DIR: /compiled/inductor
      TRITON_CACHE_DIR: /compiled/triton
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
