# Swaps in a Redis Cluster of three masters:
#   docker compose -f compose.yaml -f compose.cluster.yaml up --build
# They share one machine, so they add cores for Redis, and have no replicas.
x-node: &node
  image: redis:7.2-alpine
  user: redis
  restart: unless-stopped
  entrypoint:
    - sh
    - -c
    - >-
      sh /join-cluster.sh 0 "$$0:6379" redis-1:6379 redis-2:6379 redis-3:6379 &
      exec redis-server --dir /data --appendonly yes --save ""
      --maxmemory ${REDIS_MAXMEMORY:-4gb} --maxmemory-policy noeviction
      --cluster-enabled yes --cluster-node-timeout 5000 --cluster-require-full-coverage no
      --cluster-announce-hostname "$$0" --cluster-preferred-endpoint-type hostname
  configs:
    - {source: join-cluster, target: /join-cluster.sh}
  healthcheck:
    test: [CMD, sh, -c, "redis-cli cluster info | grep -q cluster_slots_ok:16384"]
    interval: 2s
    timeout: 3s
    start_period: 2m

x-client: &client
  environment:
    TAILRACE_REDIS_URL: ${TAILRACE_REDIS_URL:-redis://redis-1:6379,redis-2:6379,redis-3:6379}
  depends_on:
    redis: !reset null
    redis-1: {condition: service_healthy}
    redis-2: {condition: service_healthy}
    redis-3: {condition: service_healthy}

services:
  # It starts only when it is named, to move its data to the cluster.
  redis:
    profiles: [single]

  redis-1:
    <<: *node
    command: [redis-1]
    volumes: [redis-1:/data]

  redis-2:
    <<: *node
    command: [redis-2]
    volumes: [redis-2:/data]

  redis-3:
    <<: *node
    command: [redis-3]
    volumes: [redis-3:/data]

  gateway: *client
  worker: *client
  embedder: *client
  reranker: *client

configs:
  join-cluster:
    file: deploy/helm/files/join-cluster.sh

volumes:
  redis-1:
  redis-2:
  redis-3:
