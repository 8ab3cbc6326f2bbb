# Kernels that the build has not compiled are compiled on first use, so the image that runs keeps
# nvcc, the CUDA headers and a C++ compiler for FlashInfer, and a C compiler and Python's headers for
# Triton. The CUDA version must match that of the torch in constraints.txt, which brings its own NCCL.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ gcc git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/tailrace
ENV PATH=/opt/tailrace/bin:$PATH PIP_NO_CACHE_DIR=1 CUDA_HOME=/usr/local/cuda
WORKDIR /source

COPY pyproject.toml constraints.txt ./
COPY scripts/requirements.py scripts/
RUN python scripts/requirements.py base > requirements.txt \
    && python scripts/requirements.py tracing >> requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

ARG FLASHINFER_REPO
ARG FLASHINFER_COMMIT
COPY deploy/flashinfer-source.sh deploy/
RUN sh deploy/flashinfer-source.sh > requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

COPY . .
RUN pip install --no-deps .

# Compute capabilities. Each adds many minutes to the build.
ARG CARDS="8.0 9.0 12.0"
RUN sh deploy/compile-kernels.sh /opt/kernels $CARDS
ENV PYTHONPATH=/opt/kernels TRITON_CACHE_MANAGER=triton_cache:CompiledFirst

RUN useradd --uid 10001 --create-home tailrace && install -d -o tailrace -g tailrace /cache /kv-cache
ENV HF_HOME=/cache/huggingface FLASHINFER_WORKSPACE_BASE=/cache/flashinfer \
    TRITON_CACHE_DIR=/cache/triton CUDA_CACHE_PATH=/cache/cuda
USER 10001
WORKDIR /home/tailrace
CMD ["tailrace", "worker"]
