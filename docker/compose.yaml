# export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(openssl rand -hex 32)
# docker compose -f docker/compose.yaml up --build -d
# ray job submit --address http://127.0.0.1:8265 jobs/kto.py
name: raykto

x-raykto: &raykto
  image: raykto:cpu
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
  init: true
  shm_size: 2gb
  volumes:
    - shared:/shared
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random string}
    RAY_USAGE_STATS_REPORT_URL: http://127.0.0.1:9/
    MLFLOW_TRACKING_URI: http://mlflow:5000
    XDG_DATA_HOME: /shared/data
    XDG_CACHE_HOME: /shared/cache

services:
  head:
    <<: *raykto
    command: ray start --block --head --num-cpus 0 --dashboard-host 0.0.0.0 --disable-usage-stats
    ports:
      - 127.0.0.1:8265:8265
    healthcheck:
      test: [CMD, ray, health-check, --address, "127.0.0.1:6379"]
      interval: 10s
      start_period: 60s

  worker:
    <<: *raykto
    command: ray start --block --address head:6379
    restart: unless-stopped
    depends_on:
      head:
        condition: service_healthy

  mlflow:
    <<: *raykto
    environment: {}
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --workers 1
      --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
      --backend-store-uri sqlite:////shared/mlflow.db --artifacts-destination /shared/mlflow-artifacts
    ports:
      - 127.0.0.1:5000:5000

volumes:
  shared:
