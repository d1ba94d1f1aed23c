# One image for CPU and CUDA: PyTorch's default Linux wheels carry the CUDA libraries.
# For a much smaller, CPU-only image, set TORCH_INDEX to the CPU index that pytorch.org lists.
# BASE may be any Debian or Ubuntu image that has Python 3.11.4 or later, with its headers.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# hdbscan publishes no wheel for Linux on ARM, so there pip compiles it.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && python -m venv /opt/fbftl
ENV PATH=/opt/fbftl/bin:$PATH PIP_NO_CACHE_DIR=1

ARG TORCH="torch torchvision"
ARG TORCH_INDEX=""
RUN pip install ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} $TORCH

WORKDIR /app
COPY pyproject.toml hatch_build.py README.md LICENSE ./
COPY fbftl_flwr fbftl_flwr
COPY experiments experiments
# Such as "[hf,onnx]".
ARG EXTRAS=""
RUN pip install ".$EXTRAS"

FROM ${BASE}
COPY --from=build /opt/fbftl /opt/fbftl
RUN useradd --create-home --uid 10001 fbftl && install -d -o fbftl /runs /cache

USER fbftl
WORKDIR /home/fbftl
ENV PATH=/opt/fbftl/bin:$PATH \
    FBFTL_CACHE=/cache \
    HF_HOME=/cache/huggingface \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1
# So that an image which lacks a part of the package is not built.
RUN fbftl list > /dev/null
CMD ["fbftl", "--help"]
