{{/* Takes a Kubernetes quantity. */}}
{{- define "tailrace.bytes" -}}
{{- $units := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 -}}
{{- range $power, $unit := list "" "Ki" "Mi" "Gi" "Ti" "Pi" -}}
{{- $factor := 1 -}}
{{- range until $power }}{{ $factor = mul $factor 1024 }}{{ end -}}
{{- $_ := set $units $unit $factor -}}
{{- end -}}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) -}}
{{- $factor := get $units $unit | required (printf "%v is not a size such as 16Gi" .) -}}
{{- mulf (trimSuffix $unit (toString .)) $factor | ceil | int64 -}}
{{- end -}}

{{/* Takes a pool, and changes it: it gets its tiers' flags, and the memory and storage for them. */}}
{{- define "tailrace.addTiers" -}}
{{- $limits := .resources.limits | default dict -}}
{{- $requests := .resources.requests | default dict -}}
{{- $host := toString .hostCache -}}
{{- /* Or each pod of a node would take its share of the whole node's memory. */ -}}
{{- if and (empty $host) .gpus (not $limits.memory) -}}
{{- $host = printf "%dGi" (mul 4 .gpus) -}}
{{- end -}}
{{- if $host -}}
{{- $size := include "tailrace.bytes" $host | int64 -}}
{{- $_ := set .flags "host-cache-size" (mul $size .nodes | toString) -}}
{{- if and $size (not $limits.memory) (not $requests.memory) -}}
{{- $_ = set .resources "requests" (set $requests "memory" "0") -}}
{{- end -}}
{{- range list $limits $requests -}}
{{- if and $size .memory -}}
{{- $_ = set . "memory" (include "tailrace.bytes" .memory | add $size | toString) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if .diskCache -}}
{{- $size := include "tailrace.bytes" .diskCache | int64 -}}
{{- $_ := set .flags "disk-cache" "/cache/kv" -}}
{{- $_ = set .flags "disk-cache-size" (toString $size) -}}
{{- /* The folder may pass its size by a twentieth. */ -}}
{{- $claim := add (include "tailrace.bytes" .cache.size) $size (div $size 20) -}}
{{- $_ = set .cache "size" (printf "%dGi" (divf $claim 1073741824 | ceil | int64)) -}}
{{- end -}}
{{- end -}}
