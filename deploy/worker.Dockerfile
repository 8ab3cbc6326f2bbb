FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/tailrace
ENV PATH=/opt/tailrace/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source

COPY pyproject.toml constraints.txt ./
COPY scripts/requirements.py scripts/
# The default build of torch brings gigabytes of CUDA libraries.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX_URL" torch \
    && python scripts/requirements.py base > requirements.txt \
    && python scripts/requirements.py tracing >> requirements.txt \
    && pip install -c constraints.txt -r requirements.txt

COPY . .
# With no compiler, the install would succeed without the kernels.
RUN pip install --no-deps . && python -I -c 'import tailrace.kernels._native'

FROM python:3.11-slim-bookworm
RUN useradd --uid 10001 --create-home tailrace && install -d -o tailrace -g tailrace /cache /kv-cache
COPY --from=build /opt/tailrace /opt/tailrace
ENV PATH=/opt/tailrace/bin:$PATH HF_HOME=/cache/huggingface
USER 10001
CMD ["tailrace", "worker"]
