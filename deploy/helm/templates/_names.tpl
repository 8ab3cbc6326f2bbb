{{/* Short enough that the name of a pool's autoscaler, with KEDA's prefix, has 63 characters. */}}
{{- define "tailrace.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-tailrace") (contains "tailrace" .Release.Name) -}}
{{- /* A release's name may begin with a digit, and a Service's may not. */ -}}
{{- if regexMatch "^[0-9]" $name -}}
{{- $name = print "tailrace-" .Release.Name -}}
{{- end -}}
{{- if gt (len $name) 30 -}}
{{- $name = print (trunc 23 $name) "-" (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name | replace "." "-" -}}
{{- end -}}

{{/* Takes the root and a component: gateway, redis or worker-POOL. */}}
{{- define "tailrace.selector" -}}
app.kubernetes.io/name: tailrace
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* Takes the same. */}}
{{- define "tailrace.metadata" -}}
{{- $root := first . -}}
name: {{ include "tailrace.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "tailrace.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end -}}

{{/* Percent-encodes as Python's `quote` does, with no safe character. */}}
{{- define "tailrace.escape" -}}
{{- urlquery . | replace "+" "%20" -}}
{{- end -}}

{{/* The pools with their defaults filled in, as a JSON array. */}}
{{- define "tailrace.pools" -}}
{{- $pools := list -}}
{{- range .Values.pools -}}
{{- $pool := mergeOverwrite (deepCopy $.Values.poolDefaults) (deepCopy .) -}}
{{- $_ := set $pool "servedName" (.servedName | default .model) -}}
{{- range $pools -}}
{{- if or (eq .name $pool.name) (eq .servedName $pool.servedName) -}}
{{- fail (printf "The pools %s and %s clash; give each its own name, and its own model or servedName" .name $pool.name) -}}
{{- end -}}
{{- end -}}
{{- $scaling := $pool.autoscaling -}}
{{- $_ = set $pool "fewest" (ternary $scaling.minReplicas $pool.replicas $scaling.enabled | int) -}}
{{- $_ = set $pool "most" (ternary $scaling.maxReplicas $pool.replicas $scaling.enabled | int) -}}
{{- if gt $pool.fewest $pool.most -}}
{{- fail (printf "The pool %s has a minReplicas above its maxReplicas" $pool.name) -}}
{{- end -}}
{{- if gt (int $pool.nodes) 1 -}}
{{- if or $scaling.enabled (gt $pool.most 1) -}}
{{- fail (printf "The pool %s spans nodes, and so is one worker; give it at most 1 replica, and no autoscaling" $pool.name) -}}
{{- end -}}
{{- if gt (len (print (include "tailrace.name" $) "-worker-" $pool.name)) 52 -}}
{{- fail (printf "The name of the pool %s is too long for a StatefulSet of this release; shorten it" $pool.name) -}}
{{- end -}}
{{- end -}}
{{- $slots := get $pool.flags "max-sequences" | int -}}
{{- if and $scaling.enabled $slots (gt (int $scaling.jobsPerWorker) $slots) -}}
{{- fail (printf "A batch might never scale the pool %s up; set its autoscaling.jobsPerWorker to %d, its max-sequences, or less" $pool.name $slots) -}}
{{- end -}}
{{- /* Workers on two nodes cannot share a ReadWriteOnce claim: the second would never start. */ -}}
{{- $shared := or (le (max $pool.most $pool.nodes) 1) (eq $pool.cache.accessMode "ReadWriteMany") -}}
{{- $_ = set $pool.cache "kind" (ternary "given" (ternary "shared" "perPod" $shared) (not (empty $pool.cache.volume))) -}}
{{- include "tailrace.addTiers" $pool -}}
{{- $pools = append $pools $pool -}}
{{- end -}}
{{- toJson $pools -}}
{{- end -}}
