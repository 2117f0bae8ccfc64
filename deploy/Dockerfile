# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t cxrflow:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t cxrflow:cuda .

FROM python:3.11-slim AS base
# KubeRay's health probes may call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/*
# Without this file, Ray's head asks cloud metadata addresses which cloud it is on.
RUN useradd --create-home --uid 1000 cxrflow \
    && echo '{}' > /home/cxrflow/ray_bootstrap_config.yaml
# `ray start` sends one report even with reports off. "none" is no URL, so that goes nowhere.
ENV PIP_NO_CACHE_DIR=1 \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=none
COPY pyproject.toml README.md /src/
COPY cxrflow /src/cxrflow
WORKDIR /home/cxrflow
CMD ["cxrflow", "--help"]

# PyPI's torch and faiss-gpu bring their own CUDA libraries; the host supplies the driver.
FROM base AS cuda
# The two faiss packages own the same files, so one goes before the other comes.
RUN pip install /src \
    && pip uninstall -y faiss-cpu \
    && pip install faiss-gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch torchvision \
    && pip install /src
USER 1000
