# One image for CPU and CUDA: PyTorch's default Linux wheels carry the CUDA libraries.
# For a much smaller, CPU-only image, set TORCH_INDEX to the CPU index that pytorch.org lists.
FROM python:3.11-slim

ARG TORCH_INDEX=""
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision

WORKDIR /app
COPY pyproject.toml hatch_build.py README.md LICENSE ./
COPY fbftl_flwr fbftl_flwr
COPY experiments experiments
RUN pip install --no-cache-dir . \
    && useradd --create-home --uid 10001 fbftl \
    && install -d -o fbftl /runs /cache

USER fbftl
WORKDIR /home/fbftl
ENV FBFTL_CACHE=/cache \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1
CMD ["fbftl", "--help"]
