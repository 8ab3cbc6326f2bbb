# Redis, a gateway and CPU workers. Settings come from .env: see .env.example.
name: tailrace

x-tailrace: &tailrace
  user: tailrace
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis:
      condition: service_healthy

# A container gets only the variables that are named for it, so each secret stays where it is needed.
x-environment: &environment
  TAILRACE_REDIS_URL: ${TAILRACE_REDIS_URL:-redis://redis:6379}
  TAILRACE_CELL: ${TAILRACE_CELL:-}
  TAILRACE_GRACE_PERIOD: ${TAILRACE_GRACE_PERIOD:-}
  TAILRACE_LOG_LEVEL: ${TAILRACE_LOG_LEVEL:-}
  TAILRACE_LOG_PROMPTS: ${TAILRACE_LOG_PROMPTS:-}
  # With no value, each is passed on only if it is set.
  OTEL_SDK_DISABLED:
  OTEL_SERVICE_NAME:
  OTEL_RESOURCE_ATTRIBUTES:
  OTEL_PROPAGATORS:
  OTEL_TRACES_EXPORTER:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_PROTOCOL:
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_EXPORTER_OTLP_TIMEOUT:
  OTEL_EXPORTER_OTLP_COMPRESSION:
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
  OTEL_EXPORTER_OTLP_TRACES_PROTOCOL:
  OTEL_EXPORTER_OTLP_TRACES_HEADERS:
  OTEL_EXPORTER_OTLP_TRACES_TIMEOUT:
  OTEL_EXPORTER_OTLP_TRACES_COMPRESSION:
  OTEL_BSP_SCHEDULE_DELAY:
  OTEL_BSP_EXPORT_TIMEOUT:
  OTEL_BSP_MAX_QUEUE_SIZE:
  OTEL_BSP_MAX_EXPORT_BATCH_SIZE:

x-retrieval: &retrieval
  TAILRACE_DEVICE_MEMORY: ${RETRIEVAL_MEMORY:-25%}
  HF_TOKEN: ${HF_TOKEN:-}

services:
  # No port is published: this Redis has no password, and holds prompts and answers.
  redis:
    image: redis:7.2-alpine
    user: redis
    restart: unless-stopped
    command: >-
      redis-server --dir /data --appendonly yes --save ""
      --maxmemory ${REDIS_MAXMEMORY:-4gb} --maxmemory-policy noeviction
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      timeout: 3s
      start_period: 2m

  gateway:
    <<: *tailrace
    build:
      context: .
      dockerfile: deploy/gateway.Dockerfile
    command: [tailrace, gateway, --host, 0.0.0.0, --port, "8000"]
    # 15 s above --grace-period, so that the drain ends before Docker's SIGKILL.
    stop_grace_period: ${TAILRACE_GRACE_PERIOD:-30}s15s
    environment:
      <<: *environment
      # With no key, the gateway starts only if this is loopback.
      TAILRACE_PUBLISHED_HOST: ${PUBLISH_HOST:-127.0.0.1}
      # The names by which other containers reach it.
      TAILRACE_ALLOWED_HOST: ${TAILRACE_ALLOWED_HOST:+${TAILRACE_ALLOWED_HOST},}gateway,${COMPOSE_PROJECT_NAME}-gateway-1,host.docker.internal
      TAILRACE_EXPECT_MODEL: ${TAILRACE_EXPECT_MODEL:+${TAILRACE_EXPECT_MODEL},}${TAILRACE_SERVED_NAME:-${TAILRACE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}}
      TAILRACE_PROCESSES: ${TAILRACE_PROCESSES:-}
      TAILRACE_API_KEY: ${TAILRACE_API_KEY:-}
      TAILRACE_KEY_FILE: ${TAILRACE_KEY_FILE:-}
      TAILRACE_SSL_CERTFILE: ${TAILRACE_SSL_CERTFILE:-}
      TAILRACE_SSL_KEYFILE: ${TAILRACE_SSL_KEYFILE:-}
      TAILRACE_NO_AUTH: ${TAILRACE_NO_AUTH:-}
      TAILRACE_DEFAULT_MODEL: ${TAILRACE_DEFAULT_MODEL:-}
      TAILRACE_STORE_EXPIRY: ${TAILRACE_STORE_EXPIRY:-}
      TAILRACE_QUEUE_TIMEOUT: ${TAILRACE_QUEUE_TIMEOUT:-}
      TAILRACE_MAX_QUEUED_JOBS: ${TAILRACE_MAX_QUEUED_JOBS:-}
      TAILRACE_MAX_QUEUED_SIZE: ${TAILRACE_MAX_QUEUED_SIZE:-}
      TAILRACE_KEY_CONCURRENCY: ${TAILRACE_KEY_CONCURRENCY:-}
      TAILRACE_KEY_RATE: ${TAILRACE_KEY_RATE:-}
      TAILRACE_JOB_RETENTION: ${TAILRACE_JOB_RETENTION:-}
      TAILRACE_STREAM_RETENTION: ${TAILRACE_STREAM_RETENTION:-}
      TAILRACE_GATEWAY_LEASE: ${TAILRACE_GATEWAY_LEASE:-}
      TAILRACE_SEND_TIMEOUT: ${TAILRACE_SEND_TIMEOUT:-}
      TAILRACE_CORS_ORIGIN: ${TAILRACE_CORS_ORIGIN:-}
      TAILRACE_MAX_BODY_SIZE: ${TAILRACE_MAX_BODY_SIZE:-}
      TAILRACE_PICTURE_HOST: ${TAILRACE_PICTURE_HOST:-}
      TAILRACE_PICTURE_TIMEOUT: ${TAILRACE_PICTURE_TIMEOUT:-}
      TAILRACE_MAX_FILE_SIZE: ${TAILRACE_MAX_FILE_SIZE:-}
      TAILRACE_MAX_BATCH_LINES: ${TAILRACE_MAX_BATCH_LINES:-}
      TAILRACE_FILE_QUOTA: ${TAILRACE_FILE_QUOTA:-}
      TAILRACE_FILE_EXPIRY: ${TAILRACE_FILE_EXPIRY:-}
      TAILRACE_RESULT_EXPIRY: ${TAILRACE_RESULT_EXPIRY:-}
      TAILRACE_BATCH_MODEL_WAIT: ${TAILRACE_BATCH_MODEL_WAIT:-}
    ports:
      - ${PUBLISH_HOST:-127.0.0.1}:${PUBLISH_PORT:-${TAILRACE_PORT:-8000}}:8000
    volumes:
      # A folder, since a file that is mounted alone goes stale once an editor replaces it.
      - ${SECRETS_DIR:-no-secrets}:/run/secrets:ro
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          import http.client, os, ssl, sys
          if os.environ["TAILRACE_SSL_CERTFILE"]:  # It does not name this address.
              unverified = ssl._create_unverified_context()
              gateway = http.client.HTTPSConnection("127.0.0.1", 8000, timeout=3, context=unverified)
          else:
              gateway = http.client.HTTPConnection("127.0.0.1", 8000, timeout=3)
          gateway.request("GET", "/ready")
          sys.exit(gateway.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 30s

  worker: &worker
    <<: *tailrace
    build:
      context: .
      dockerfile: deploy/worker.Dockerfile
    command: [tailrace, worker, --health-file, /tmp/worker-ready]
    # After --grace-period, a worker stays to finish the jobs that no other can continue.
    stop_grace_period: ${TAILRACE_GRACE_PERIOD:-20}s${FINISH_SECONDS:-1800}s
    environment:
      <<: *environment
      TAILRACE_MODEL: ${TAILRACE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      TAILRACE_REVISION: ${TAILRACE_REVISION:-}
      TAILRACE_HF_OVERRIDES: ${TAILRACE_HF_OVERRIDES:-}
      TAILRACE_TRUST_REMOTE_CODE: ${TAILRACE_TRUST_REMOTE_CODE:-}
      TAILRACE_LANGUAGE_MODEL_ONLY: ${TAILRACE_LANGUAGE_MODEL_ONLY:-}
      TAILRACE_SERVED_NAME: ${TAILRACE_SERVED_NAME:-}
      TAILRACE_LORA: ${TAILRACE_LORA:-}
      TAILRACE_LORA_DIR: ${TAILRACE_LORA_DIR:-}
      TAILRACE_MAX_LORAS: ${TAILRACE_MAX_LORAS:-}
      TAILRACE_MAX_LORA_RANK: ${TAILRACE_MAX_LORA_RANK:-}
      TAILRACE_CHAT_TEMPLATE: ${TAILRACE_CHAT_TEMPLATE:-}
      TAILRACE_DIALECT: ${TAILRACE_DIALECT:-}
      TAILRACE_DEFAULT_TEMPLATE_KWARGS: ${TAILRACE_DEFAULT_TEMPLATE_KWARGS:-}
      TAILRACE_DEFAULT_SAMPLING: ${TAILRACE_DEFAULT_SAMPLING:-}
      TAILRACE_THINKING_BUDGET: ${TAILRACE_THINKING_BUDGET:-}
      TAILRACE_MAX_OUTPUT_TOKENS: ${TAILRACE_MAX_OUTPUT_TOKENS:-}
      TAILRACE_DEVICE: ${TAILRACE_DEVICE:-}
      TAILRACE_TENSOR_PARALLEL_SIZE: ${TAILRACE_TENSOR_PARALLEL_SIZE:-}
      TAILRACE_NNODES: ${TAILRACE_NNODES:-}
      TAILRACE_NODE_RANK: ${TAILRACE_NODE_RANK:-}
      TAILRACE_MASTER_ADDR: ${TAILRACE_MASTER_ADDR:-}
      TAILRACE_MASTER_PORT: ${TAILRACE_MASTER_PORT:-}
      TAILRACE_NODE_SECRET: ${TAILRACE_NODE_SECRET:-}
      TAILRACE_HEADLESS: ${TAILRACE_HEADLESS:-}
      TAILRACE_DTYPE: ${TAILRACE_DTYPE:-}
      TAILRACE_QUANTIZE: ${TAILRACE_QUANTIZE:-}
      TAILRACE_KERNELS: ${TAILRACE_KERNELS:-}
      TAILRACE_MODEL_IMPL: ${TAILRACE_MODEL_IMPL:-}
      TAILRACE_THREADS: ${TAILRACE_THREADS:-}
      TAILRACE_DEVICE_MEMORY: ${TAILRACE_DEVICE_MEMORY:-}
      TAILRACE_MAX_MODEL_LEN: ${TAILRACE_MAX_MODEL_LEN:-}
      TAILRACE_KV_CACHE_SIZE: ${TAILRACE_KV_CACHE_SIZE:-}
      TAILRACE_KV_CACHE_DTYPE: ${TAILRACE_KV_CACHE_DTYPE:-}
      TAILRACE_HOST_CACHE_SIZE: ${TAILRACE_HOST_CACHE_SIZE:-}
      TAILRACE_DISK_CACHE: ${TAILRACE_DISK_CACHE:-}
      TAILRACE_DISK_CACHE_SIZE: ${TAILRACE_DISK_CACHE_SIZE:-}
      TAILRACE_EXPERT_CACHE: ${TAILRACE_EXPERT_CACHE:-}
      TAILRACE_MAX_SEQUENCES: ${TAILRACE_MAX_SEQUENCES:-}
      TAILRACE_MAX_STEP_TOKENS: ${TAILRACE_MAX_STEP_TOKENS:-}
      TAILRACE_STREAM_INTERVAL: ${TAILRACE_STREAM_INTERVAL:-}
      TAILRACE_SPECULATE: ${TAILRACE_SPECULATE:-}
      TAILRACE_DRAFT_MODEL: ${TAILRACE_DRAFT_MODEL:-}
      TAILRACE_LEASE: ${TAILRACE_LEASE:-}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - cache:/cache
      - kv-cache:/kv-cache
    healthcheck:
      # A ready worker touches the file about once a second. A killed or frozen one leaves it to age.
      test:
        - CMD
        - python
        - -c
        - |
          import os, sys, time
          sys.exit(time.time() - os.path.getmtime("/tmp/worker-ready") > 15)
      interval: 5s
      timeout: 5s
      # The first start downloads the weights.
      start_period: 30m

  # `--profile retrieval` adds these two. They stay on the CPU, and leave a GPU to the chat model.
  embedder:
    <<: *worker
    profiles: [retrieval]
    environment:
      <<: [*environment, *retrieval]
      TAILRACE_MODEL: ${EMBEDDING_MODEL:-sentence-transformers/all-MiniLM-L6-v2}

  reranker:
    <<: *worker
    profiles: [retrieval]
    environment:
      <<: [*environment, *retrieval]
      TAILRACE_MODEL: ${RERANKING_MODEL:-cross-encoder/ms-marco-MiniLM-L6-v2}

volumes:
  redis:
  cache: # Weights and compiled kernels.
  kv-cache: # Empty, unless TAILRACE_DISK_CACHE names it. It then holds what prompts say.
  no-secrets: # Empty. It stands in for SECRETS_DIR.
