# docs/deployment.md explains the choices here, and docs/configuration.md lists the flags.

# No images are published: build and push your own. They are named REGISTRY/NAME:TAG.
images:
  registry: ""
  tag: "" # Unset, the chart's appVersion.
  gateway: tailrace-gateway
  worker: tailrace-worker
  cudaWorker: tailrace-worker-cuda
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

# Keeps this release's keys apart from others in the same Redis.
cell: main
clusterDomain: cluster.local
# Variables for gateways and workers alike, such as OTEL_EXPORTER_OTLP_ENDPOINT for tracing.
env: []

# One for each model. A pool may set anything that poolDefaults has.
pools:
  - name: smol
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    # servedName: the name that requests use. Unset, the model's.
    resources:
      # On a CPU, a worker sizes its threads and its KV cache by these limits.
      limits: {cpu: 2, memory: 4Gi}

poolDefaults:
  replicas: 1 # Unless autoscaling is enabled.
  gpus: 0 # For each pod. Several share the model by tensor parallelism.
  nodes: 1 # With more, the pool is one worker whose model so many pods share.
  gpuResource: nvidia.com/gpu
  sharedMemory: 2Gi # /dev/shm, through which cards with no direct link talk.
  # The KV cache's host tier in each pod, such as 32Gi, or 0. It is added to the pod's memory.
  # Unset, a GPU worker takes a share of its memory limit, or with no limit 4Gi for each GPU.
  hostCache: ""
  # With a size, such as 200Gi, the cache volume grows by that and keeps computed prompts.
  diskCache: ""
  flags: {} # Of `tailrace worker`, such as {max-model-len: 8192}. Null unsets one.
  gracePeriod: 20 # Seconds that jobs run on after SIGTERM, before they are handed over.
  finishSeconds: 1800 # Beyond that, for jobs that workers with other weights cannot continue.
  startupSeconds: 10800 # For the download, the compiler and the warm-up.
  # A new worker may need the GPU or the volume that an old one holds.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  # Weights and compiled kernels.
  cache:
    size: 50Gi
    storageClass: ""
    accessMode: ReadWriteOnce # With ReadWriteMany, all of a pool's workers share one claim.
    volume: {} # Any volume in place of a claim of the chart's, such as {emptyDir: {}}.
  # Needs KEDA.
  autoscaling:
    enabled: false
    minReplicas: 0
    maxReplicas: 4
    jobsPerWorker: 16 # Waiting and running. Keep it within a worker's max-sequences.
    pollingSeconds: 5
    cooldownSeconds: 1800 # With no jobs, before the last worker goes. Longer than a cold start.
    # On a Redis Cluster, KEDA reads the gateways' /metrics. Unset, at NAME-gateway.NAMESPACE.svc.
    metricsUrl: ""
  resources: {}
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  # More of the pod's spec: nodeSelector, affinity, tolerations, runtimeClassName and so on.
  podSpec: {}

gateway:
  replicas: 2
  # Of `tailrace gateway`, such as {processes: 4}, with a core and 256Mi in `resources` for each.
  flags:
    queue-timeout: 900 # A request may have to wait for a pool's first worker to start.
  gracePeriod: 30 # Seconds that streams run on after SIGTERM.
  tlsSecret: "" # A Secret with tls.crt and tls.key, with which the gateways speak only HTTPS.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podSpec: {}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # Any controller must pass a stream on unbuffered, wait for a long answer and take a large file.
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-body-size: "0" # The gateway has its own limits.

# Each is a `value`, or a `key` of an `existingSecret`.
secrets:
  # Several may be separated by commas. With neither, one is generated.
  apiKey: {value: "", existingSecret: "", key: api-key}
  # The TOML text of a key file. Gateways follow a change to it with no restart.
  keyFile: {value: "", existingSecret: "", key: keys.toml}
  # One more API key, for the ServiceMonitor, and KEDA on a cluster. With neither, it is generated.
  metricsKey: {value: "", existingSecret: "", key: metrics-key}
  hfToken: {value: "", existingSecret: "", key: hf-token}
  # Of pools with several nodes: 32 or more random characters. With neither, it is generated.
  nodeSecret: {value: "", existingSecret: "", key: node-secret}
  # These go into a URL. If an existing one has other characters than letters, digits and -._~,
  # `encodedKey` names a percent-encoded copy. With neither, the chart's Redis gets a generated one.
  redisPassword: {value: "", existingSecret: "", key: redis-password, encodedKey: ""}
  sentinelPassword: {value: "", existingSecret: "", key: sentinel-password, encodedKey: ""}

redis:
  external:
    # HOST:PORT of a Redis, of each sentinel, or of nodes of a cluster. With none, the chart starts its own.
    # KEDA connects from its own namespace, so give a Service's full name.
    addresses: []
    database: 0
    username: ""
    tls: false
    caSecret: "" # A Secret whose ca.crt signed the server's certificate.
    sentinelMaster: ""
    sentinelUsername: ""
  cluster:
    enabled: false # Redis is a cluster, be it external or the chart's own.
    # The chart's own is created with these. docs/deployment.md says how to change them later.
    masters: 3
    replicas: 1 # For each master.
  # The rest is for each of the chart's own Redis pods.
  image: redis:7.2-alpine
  # Beyond this, new requests are refused. Leave the pod room above it to rewrite its file.
  maxMemory: 4gb
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 6Gi}
  size: 16Gi
  storageClass: ""
  podSpec: {}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  rules: false
  labels: {} # Those by which your Prometheus selects them.
  interval: 15s # The rules need 30s or less.
  # The ServiceMonitor's, with a gateway.tlsSecret. Its serverName defaults to NAME-gateway.NAMESPACE.svc.
  tlsConfig: {}
