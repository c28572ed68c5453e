# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
services:
  trainer:
    build:
      args: { EXTRAS: "trainer,cuda", TORCH_INDEX: "" }
    command:
      [train, "${ACTSERVE_ALGORITHM:-a2c}", "${ACTSERVE_ENV:-CartPole-v1}", --device, cuda, --if-missing, --resume, --promote]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]
