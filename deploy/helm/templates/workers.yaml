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
{{- $isGroup := gt (int .nodes) 1 }}
{{- $name := print (include "tailrace.name" $) "-worker-" .name }}
{{- if $isGroup }}
{{- $master := printf "%s-0.%s.%s.svc.%s" $name $name $.Release.Namespace $.Values.clusterDomain }}
{{- $ranks := mul .nodes (max .gpus 1) }}
{{- $flags = mergeOverwrite $flags (dict "nnodes" .nodes "tensor-parallel-size" $ranks "master-addr" $master) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # Node 0 is not ready until the others have found it.
  selector:
    {{- include "tailrace.selector" $component | nindent 4 }}
{{- end }}
---
apiVersion: apps/v1
kind: {{ ternary "StatefulSet" "Deployment" $isGroup }}
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  {{- if $isGroup }}
  replicas: {{ mul .replicas .nodes }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  # A rolling update would wait for ever on a pod that the older ones refuse.
  updateStrategy: {type: OnDelete}
  {{- else }}
  {{- /* Or each upgrade would undo the autoscaler's choice. */}}
  {{- if not .autoscaling.enabled }}
  replicas: {{ int .replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .startupSeconds 600 }}
  strategy:
    {{- toYaml .strategy | nindent 4 }}
  {{- end }}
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
            {{- if $isGroup }}
            {{- include "tailrace.secretVariable" (list "TAILRACE_NODE_SECRET" $secrets.nodeSecret.name $secrets.nodeSecret.key) | nindent 12 }}
            - name: TAILRACE_NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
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
          persistentVolumeClaim: {claimName: {{ $name }}}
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
