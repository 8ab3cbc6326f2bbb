{{/* Where each secret in use is kept, as a JSON object of {name, key, encodedKey, ours}. */}}
{{- define "tailrace.secrets" -}}
{{- $generated := dict "apiKey" true "metricsKey" true "nodeSecret" true "redisPassword" (empty .Values.redis.external.addresses) -}}
{{- $unused := dict "metricsKey" (not .Values.monitoring.serviceMonitor) "sentinelPassword" (empty .Values.redis.external.sentinelMaster) -}}
{{- $nodes := 1 -}}
{{- range include "tailrace.pools" . | fromJsonArray -}}
{{- $nodes = max $nodes .nodes -}}
{{- if and .autoscaling.enabled (include "tailrace.isCluster" $) -}}
{{- $_ := set $unused "metricsKey" false -}}
{{- end -}}
{{- end -}}
{{- $_ := set $unused "nodeSecret" (eq $nodes 1) -}}
{{- $places := dict -}}
{{- range $id, $secret := .Values.secrets -}}
{{- if and .value .existingSecret -}}
{{- fail (printf "secrets.%s has both a value and an existingSecret; remove one" $id) -}}
{{- else if get $unused $id -}}
{{- else if .existingSecret -}}
{{- $_ := set $places $id (dict "name" .existingSecret "key" .key "encodedKey" (.encodedKey | default .key)) -}}
{{- else if or .value (get $generated $id) -}}
{{- $name := print (include "tailrace.name" $) "-secrets" -}}
{{- $encodedKey := ternary (print .key "-encoded") .key (hasSuffix "Password" $id) -}}
{{- $_ := set $places $id (dict "name" $name "key" .key "encodedKey" $encodedKey "ours" true) -}}
{{- end -}}
{{- end -}}
{{- toJson $places -}}
{{- end -}}

{{/* Takes a variable's name, a Secret's name and a key. */}}
{{- define "tailrace.secretVariable" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 | quote }}}
{{- end -}}

{{/* Takes the root and ids of secrets. Pods restart when one is given another value. */}}
{{- define "tailrace.secretsChecksum" -}}
{{- $root := first . -}}
{{- $values := list $root.Release.Namespace $root.Release.Name -}}
{{- range rest . -}}
{{- $values = append $values (get $root.Values.secrets .).value -}}
{{- end -}}
checksum/secrets: {{ toJson $values | sha256sum | quote }}
{{- end -}}
