{{/* Not empty for a Redis Cluster, the chart's own or another. */}}
{{- define "tailrace.isCluster" -}}
{{- if .Values.redis.cluster.enabled }}true{{ end -}}
{{- end -}}

{{/* What follows a pod's name in the host name of a node of the chart's cluster. */}}
{{- define "tailrace.redisDomain" -}}
{{ include "tailrace.name" . }}-redis-cluster.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end -}}

{{/* HOST:PORT of each of those nodes, as a JSON array. */}}
{{- define "tailrace.redisNodes" -}}
{{- $nodes := list -}}
{{- range until (mul .Values.redis.cluster.masters (add1 .Values.redis.cluster.replicas) | int) -}}
{{- $nodes = append $nodes (printf "%s-redis-cluster-%d.%s:6379" (include "tailrace.name" $) . (include "tailrace.redisDomain" $)) -}}
{{- end -}}
{{- toJson $nodes -}}
{{- end -}}

{{/* HOST:PORT of Redis, of its sentinels or of some nodes of its cluster, from any namespace. */}}
{{- define "tailrace.redisAddresses" -}}
{{- $external := .Values.redis.external -}}
{{- $isCluster := include "tailrace.isCluster" . -}}
{{- if not $external.addresses -}}
{{- if compact (values $external) -}}
{{- fail "redis.external has settings but no addresses; add them, or remove the settings" -}}
{{- end -}}
{{- if $isCluster -}}
{{- slice (include "tailrace.redisNodes" . | fromJsonArray) 0 3 | join "," -}}
{{- else -}}
{{ include "tailrace.name" . }}-redis.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:6379
{{- end -}}
{{- else if and $isCluster (or $external.sentinelMaster $external.database) -}}
{{- fail "A Redis Cluster has no sentinelMaster and only database 0; remove them from redis.external" -}}
{{- else if and (gt (len $external.addresses) 1) (not $external.sentinelMaster) (not $isCluster) -}}
{{- fail "Several redis.external.addresses need a sentinelMaster, or redis.cluster.enabled" -}}
{{- else if and $external.caSecret (not $external.tls) -}}
{{- fail "redis.external.caSecret needs redis.external.tls" -}}
{{- else -}}
{{- join "," $external.addresses -}}
{{- end -}}
{{- end -}}

{{/* The kubelet puts the passwords into the URL, so that no manifest but a Secret holds them. */}}
{{- define "tailrace.redisVariables" -}}
{{- $redis := .Values.redis.external -}}
{{- $secrets := include "tailrace.secrets" . | fromJson -}}
{{- $scheme := ternary "rediss" "redis" $redis.tls -}}
{{- $login := include "tailrace.escape" $redis.username -}}
{{- $path := int $redis.database | toString -}}
{{- $options := list -}}
{{- with $secrets.redisPassword -}}
{{- $login = print $login ":$(REDIS_PASSWORD)" }}
{{ include "tailrace.secretVariable" (list "REDIS_PASSWORD" .name .encodedKey) }}
{{- end -}}
{{- with $redis.sentinelMaster -}}
{{- $scheme = print $scheme "+sentinel" -}}
{{- $path = print (include "tailrace.escape" .) "/" $path -}}
{{- end -}}
{{- with $redis.sentinelUsername -}}
{{- $options = append $options (print "sentinel_username=" (include "tailrace.escape" .)) -}}
{{- end -}}
{{- with $secrets.sentinelPassword -}}
{{- $options = append $options "sentinel_password=$(SENTINEL_PASSWORD)" }}
{{ include "tailrace.secretVariable" (list "SENTINEL_PASSWORD" .name .encodedKey) }}
{{- end -}}
{{- if $redis.caSecret -}}
{{- $options = append $options "ssl_ca_certs=/etc/redis-ca/ca.crt" -}}
{{- end }}
- name: TAILRACE_REDIS_URL
  value: "{{ $scheme }}://{{ with $login }}{{ . }}@{{ end }}{{ include "tailrace.redisAddresses" . }}/{{ $path }}{{ with $options }}?{{ join "&" . }}{{ end }}"
{{- end -}}
