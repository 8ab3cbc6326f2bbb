{{- $secrets := include "tailrace.secrets" . | fromJson }}
{{- range $pool := include "tailrace.pools" . | fromJsonArray }}
{{- $component := list $ (print "worker-" .name) }}
{{- $flags := dict "device" "cpu" }}
{{- $resources := .resources }}
{{- if .gpus }}
{{- /* Under `auto`, a pod that lost its GPU would serve from the CPU unnoticed. */}}
{{- $flags = dict "device" "cuda" "tensor-parallel-size" .gpus }}
{{- $toleration := dict "key" .gpuResource "operator" "Exists" "effect" "NoSchedule" }}
{{- $_ := set .podSpec "tolerations" (append (.podSpec.tolerations | default list) $toleration) }}
{{- $resources = mergeOverwrite $resources (dict "limits" (dict .gpuResource .gpus)) }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  {{- /* Or each upgrade would undo the autoscaler's choice. */}}
  {{- if not .autoscaling.enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .startupSeconds 600 }}
  strategy:
    {{- toYaml .strategy | nindent 4 }}
  selector:
    matchLabels:
      {{- include "tailrace.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tailrace.selector" $component | nindent 8 }}
      annotations:
        {{- include "tailrace.secretsChecksum" (list $ "hfToken" "redisPassword" "sentinelPassword") | nindent 8 }}
        {{- with .podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- /* As process 1, a worker that is still loading would ignore SIGTERM. */}}
      {{- include "tailrace.podSpec" (list $ 10001 (dict "shareProcessNamespace" true) .podSpec) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .gracePeriod .finishSeconds 15 }}
      containers:
        - name: worker
          {{- include "tailrace.image" (list $ (ternary "worker" "cudaWorker" (empty .gpus))) | nindent 10 }}
          command: [tailrace, worker]
          args:
            {{- $ours := dict "model" .model "served-name" .servedName "grace-period" .gracePeriod "health-file" "/tmp/worker-ready" }}
            {{- include "tailrace.arguments" (mergeOverwrite $flags .flags $ours) | trim | nindent 12 }}
          env:
            {{- with $secrets.hfToken }}
            {{- include "tailrace.secretVariable" (list "HF_TOKEN" .name .key) | nindent 12 }}
            {{- end }}
            {{- include "tailrace.variables" (list $ $pool) | nindent 12 }}
          startupProbe:
            {{- include "tailrace.workerProbe" 10 | nindent 12 }}
            # A crashed container leaves its file behind, which must be stale by the first look.
            initialDelaySeconds: 15
            periodSeconds: 5
            failureThreshold: {{ div (add .startupSeconds 4) 5 }}
          readinessProbe:
            {{- include "tailrace.workerProbe" 15 | nindent 12 }}
          # A worker whose engine hangs exits by itself after two minutes, and logs why.
          livenessProbe:
            {{- include "tailrace.workerProbe" 150 | nindent 12 }}
            periodSeconds: 30
          resources:
            {{- toYaml $resources | nindent 12 }}
          {{- include "tailrace.containerSecurity" $ | nindent 10 }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            {{- include "tailrace.mounts" (list $ $pool) | nindent 12 }}
      volumes:
        - name: cache
          {{- if eq .cache.kind "given" }}
          {{- toYaml .cache.volume | nindent 10 }}
          {{- else if eq .cache.kind "shared" }}
          persistentVolumeClaim: {claimName: {{ include "tailrace.name" $ }}-worker-{{ .name }}}
          {{- else }}
          ephemeral:
            volumeClaimTemplate:
              spec:
                {{- include "tailrace.claim" .cache | nindent 16 }}
          {{- end }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote .sharedMemory }}}
        {{- include "tailrace.volumes" (list $ $pool) | nindent 8 }}
---
{{ include "tailrace.disruptionBudget" (append $component .fewest) }}
{{- if eq .cache.kind "shared" }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  {{- include "tailrace.claim" .cache | nindent 2 }}
{{- end }}
{{- end }}
