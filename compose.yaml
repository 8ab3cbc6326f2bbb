# Redis, a gateway and CPU workers. Settings come from .env: see .env.example.
name: tailrace

x-tailrace: &tailrace
  user: tailrace
  init: true
  restart: unless-stopped
  # Above either --grace-period, so that the drain ends before Docker's SIGKILL.
  stop_grace_period: 45s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    redis:
      condition: service_healthy

services:
  # No port is published: this Redis has no password, and holds prompts and answers.
  redis:
    image: redis:7.2-alpine
    user: redis
    restart: unless-stopped
    command: [redis-server, --dir, /data, --appendonly, "yes", --save, "", --maxmemory-policy, noeviction]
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
    environment:
      TAILRACE_REDIS_URL: redis://redis:6379
      TAILRACE_EXPECT_MODEL: ${TAILRACE_SERVED_NAME:-${TAILRACE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}}
      TAILRACE_API_KEY: ${TAILRACE_API_KEY:-}
    ports:
      - ${PUBLISH_HOST:-127.0.0.1}:${PUBLISH_PORT:-8000}:8000
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          import http.client, sys
          gateway = http.client.HTTPConnection("127.0.0.1", 8000, timeout=3)
          gateway.request("GET", "/ready")
          sys.exit(gateway.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 30s

  worker:
    <<: *tailrace
    build:
      context: .
      dockerfile: deploy/worker.Dockerfile
    command: [tailrace, worker, --health-file, /tmp/worker-ready]
    environment:
      TAILRACE_REDIS_URL: redis://redis:6379
      TAILRACE_MODEL: ${TAILRACE_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      TAILRACE_REVISION: ${TAILRACE_REVISION:-}
      TAILRACE_SERVED_NAME: ${TAILRACE_SERVED_NAME:-}
      TAILRACE_DTYPE: ${TAILRACE_DTYPE:-}
      TAILRACE_QUANTIZE: ${TAILRACE_QUANTIZE:-}
      TAILRACE_THREADS: ${TAILRACE_THREADS:-}
      TAILRACE_MAX_MODEL_LEN: ${TAILRACE_MAX_MODEL_LEN:-}
      TAILRACE_KV_CACHE_SIZE: ${TAILRACE_KV_CACHE_SIZE:-}
      HF_TOKEN: ${HF_TOKEN:-}
    volumes:
      - cache:/cache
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

volumes:
  redis:
  cache: # Weights and compiled kernels.
