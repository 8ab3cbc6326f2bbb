{{- $name := include "tailrace.name" . }}
{{- $redis := .Values.redis.external }}
{{- $secrets := include "tailrace.secrets" . | fromJson }}
{{- $credentials := list }}
{{- with $secrets.redisPassword }}
{{- $credentials = append $credentials (dict "parameter" "password" "name" .name "key" .key) }}
{{- end }}
{{- with $secrets.sentinelPassword }}
{{- $credentials = append $credentials (dict "parameter" "sentinelPassword" "name" .name "key" .key) }}
{{- end }}
{{- with $redis.caSecret }}
{{- $credentials = append $credentials (dict "parameter" "ca" "name" . "key" "ca.crt") }}
{{- end }}
{{- if include "tailrace.isCluster" . }}
{{- $credentials = list }}
{{- with $secrets.metricsKey }}
{{- $credentials = list (dict "parameter" "token" "name" .name "key" .key) }}
{{- end }}
{{- end }}
{{- $scheme := ternary "http" "https" (empty .Values.gateway.tlsSecret) }}
{{- $metrics := printf "%s://%s-gateway.%s.svc:%d/metrics" $scheme $name .Release.Namespace (int .Values.service.port) }}
{{- range $pool := include "tailrace.pools" . | fromJsonArray }}
{{- if .autoscaling.enabled }}
{{- $component := list $ (print "worker-" .name) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}-worker-{{ .name }}}
  minReplicaCount: {{ int .fewest }}
  maxReplicaCount: {{ int .most }}
  pollingInterval: {{ int .autoscaling.pollingSeconds }}
  cooldownPeriod: {{ int .autoscaling.cooldownSeconds }}
  triggers:
    {{- if include "tailrace.isCluster" $ }}
    # A cluster has a stream in each shard, and shards come with masters. The gateways add them up.
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: {{ .autoscaling.metricsUrl | default $metrics | quote }}
        format: prometheus
        valueLocation: {{ printf "tailrace_unfinished_jobs{model=%q}" .servedName | quote }}
        targetValue: {{ int .autoscaling.jobsPerWorker | quote }}
        authMode: bearer
    {{- else }}
    - type: {{ if $redis.sentinelMaster }}redis-sentinel-streams{{ else }}redis-streams{{ end }}
      metricType: AverageValue
      # With no consumer group KEDA runs XLEN, which counts the jobs that wait or run, and is 0 for a
      # stream that does not exist yet. A group's pending count would miss those that wait.
      metadata:
        stream: {{ printf "tailrace:{%s}:queue:%s" $.Values.cell (include "tailrace.escape" .servedName | replace "%2F" "/") | quote }}
        streamLength: {{ int .autoscaling.jobsPerWorker | quote }}
        {{ if $redis.sentinelMaster }}addresses{{ else }}address{{ end }}: {{ include "tailrace.redisAddresses" $ | quote }}
        databaseIndex: {{ int $redis.database | quote }}
        enableTLS: {{ quote $redis.tls }}
        {{- range $field, $value := pick $redis "username" "sentinelMaster" "sentinelUsername" }}
        {{- if $value }}
        {{ $field }}: {{ quote $value }}
        {{- end }}
        {{- end }}
    {{- end }}
      {{- if $credentials }}
      authenticationRef: {name: {{ $name }}-worker-{{ .name }}}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  secretTargetRef:
    {{- toYaml $credentials | nindent 4 }}
      {{- end }}
{{- end }}
{{- end }}
