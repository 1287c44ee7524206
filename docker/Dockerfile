# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu  -t raykto:cpu  .
#   docker build -f docker/Dockerfile --target cuda -t raykto:cuda .

FROM python:3.11-slim-bookworm AS cpu
# KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*
COPY . /opt/raykto
# hadolint ignore=DL3013
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --torch-backend cpu -c /opt/raykto/constraints.txt /opt/raykto \
    && /opt/raykto/docker/add-user.sh
ENV RAY_USAGE_STATS_ENABLED=0 RAY_JOB_STOP_WAIT_TIME_S=120 MLFLOW_DISABLE_TELEMETRY=true
USER 1000
WORKDIR /opt/raykto
CMD ["raykto", "--help"]

# vLLM and torch.compile build kernels at run time, so this needs the CUDA toolkit and Python's headers.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS cuda
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/* && userdel -r ubuntu && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY . /opt/raykto
RUN grep -vE '^(torch|numpy)==' /opt/raykto/constraints.txt > /tmp/constraints.txt \
    && pip install --no-cache-dir -c /tmp/constraints.txt '/opt/raykto[vllm,qlora]' \
    && /opt/raykto/docker/add-user.sh
ENV RAY_USAGE_STATS_ENABLED=0 RAY_JOB_STOP_WAIT_TIME_S=120 MLFLOW_DISABLE_TELEMETRY=true VLLM_NO_USAGE_STATS=1
USER 1000
WORKDIR /opt/raykto
CMD ["raykto", "--help"]
