{{- $name := print (include "tailrace.name" .) "-secrets" }}
{{- /* What an earlier revision generated must outlive an upgrade. */}}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $data := dict }}
{{- range $id, $place := include "tailrace.secrets" . | fromJson }}
{{- if .ours }}
{{- $value := (get $.Values.secrets $id).value | default (get $earlier .key | b64dec) | default (randAlphaNum 40) }}
{{- $_ := set $data .encodedKey (include "tailrace.escape" $value | b64enc) }}
{{- $_ = set $data .key (b64enc $value) }}
{{- end }}
{{- end }}
{{- with $data }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tailrace.metadata" (list $ "secrets") | nindent 2 }}
data:
  {{- toYaml . | nindent 2 }}
{{- end }}
