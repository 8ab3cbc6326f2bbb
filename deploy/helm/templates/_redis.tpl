{{/* HOST:PORT of Redis, or of its sentinels, from any namespace. */}}
{{- define "tailrace.redisAddresses" -}}
{{- $external := .Values.redis.external -}}
{{- if not $external.addresses -}}
{{- if compact (values $external) -}}
{{- fail "redis.external has settings but no addresses; add them, or remove the settings" -}}
{{- end -}}
{{ include "tailrace.name" . }}-redis.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:6379
{{- else if and (gt (len $external.addresses) 1) (not $external.sentinelMaster) -}}
{{- fail "Several redis.external.addresses are sentinels, and need a sentinelMaster; Redis Cluster is not supported" -}}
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
