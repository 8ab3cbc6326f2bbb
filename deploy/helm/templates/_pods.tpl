{{/* Takes a map of flags. A list repeats its flag, a map is written as JSON, and null is left out. */}}
{{- define "tailrace.arguments" -}}
{{- range $flag, $given := . -}}
{{- range ternary $given (list $given) (kindIs "slice" $given) -}}
{{- if not (kindIs "invalid" .) -}}
{{- $text := ternary (toString .) (toJson .) (kindIs "string" .) }}
{{- /* The kubelet would expand $(NAME). */}}
- {{ printf "--%s=%s" $flag $text | replace "$" "$$" | quote }}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* Takes the root and the key of an image's name. */}}
{{- define "tailrace.image" -}}
{{- $images := (first .).Values.images -}}
{{- $name := list $images.registry (get $images (last .)) | compact | join "/" -}}
image: {{ printf "%s:%s" $name ($images.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $images.pullPolicy }}
{{- end -}}

{{/* Takes the root, the image's user, and maps of more fields, of which the later win. */}}
{{- define "tailrace.podSpec" -}}
{{- $root := first . -}}
{{- $user := index . 1 -}}
{{- $security := dict "runAsNonRoot" true "runAsUser" $user "runAsGroup" $user "fsGroup" $user -}}
{{- $_ := set $security "fsGroupChangePolicy" "OnRootMismatch" -}}
{{- $_ = set $security "seccompProfile" (dict "type" "RuntimeDefault") -}}
{{- $spec := dict "securityContext" $security "automountServiceAccountToken" false -}}
{{- /* A Service named tailrace would set TAILRACE_PORT=tcp://..., which reads as --port. */ -}}
{{- $_ = set $spec "enableServiceLinks" false -}}
{{- range $root.Values.images.pullSecrets -}}
{{- $_ = set $spec "imagePullSecrets" (append ($spec.imagePullSecrets | default list) (dict "name" .)) -}}
{{- end -}}
{{- range slice . 2 -}}
{{- $spec = mergeOverwrite $spec (deepCopy .) -}}
{{- end -}}
{{- toYaml $spec -}}
{{- end -}}

{{- define "tailrace.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* This and the next two take the root, and the values of the gateway or of a pool. */}}
{{- define "tailrace.variables" -}}
- {name: HOME, value: /tmp}
- {name: TAILRACE_CELL, value: {{ quote (first .).Values.cell }}}
{{- include "tailrace.redisVariables" (first .) }}
{{- with concat (first .).Values.env (last .).env }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "tailrace.mounts" -}}
- {name: tmp, mountPath: /tmp}
{{- if (first .).Values.redis.external.caSecret }}
- {name: redis-ca, mountPath: /etc/redis-ca, readOnly: true}
{{- end }}
{{- with (last .).volumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "tailrace.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- with (first .).Values.redis.external.caSecret }}
- name: redis-ca
  secret:
    secretName: {{ quote . }}
    items: [{key: ca.crt, path: ca.crt}]
{{- end }}
{{- with (last .).volumes }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* Takes a map with a size, a storageClass and perhaps an accessMode. */}}
{{- define "tailrace.claim" -}}
accessModes: [{{ .accessMode | default "ReadWriteOnce" }}]
{{- with .storageClass }}
storageClassName: {{ quote . }}
{{- end }}
resources:
  requests: {storage: {{ quote .size }}}
{{- end -}}

{{/*
Takes the root, a component and the fewest replicas that it is to have. `maxUnavailable` would count
the pods that an autoscaler wants and no node has room for, and so could forbid every eviction.
*/}}
{{- define "tailrace.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tailrace.metadata" (initial .) | nindent 2 }}
spec:
  minAvailable: {{ max 0 (sub (last .) 1) }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "tailrace.selector" (initial .) | nindent 6 }}
{{- end -}}

{{/* Takes an age in seconds. A worker touches the file about once a second, once it is warm. */}}
{{- define "tailrace.workerProbe" -}}
exec:
  command:
    - python
    - -Sc
    - import os, sys, time; sys.exit(time.time() - os.path.getmtime("/tmp/worker-ready") > {{ . }})
timeoutSeconds: 5
{{- end -}}
