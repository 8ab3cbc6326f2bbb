{{- $monitoring := .Values.monitoring }}
{{- $metadata := include "tailrace.metadata" (list . "monitoring") | fromYaml }}
{{- $_ := mergeOverwrite $metadata.labels $monitoring.labels }}
{{- with and $monitoring.serviceMonitor (include "tailrace.secrets" . | fromJson).metricsKey }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "tailrace.selector" (list $ "gateway") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitoring.interval }}
      {{- if $.Values.gateway.tlsSecret }}
      scheme: https
      {{- /* Prometheus dials each pod's address, which no certificate names. */}}
      {{- $service := printf "%s-gateway.%s.svc" (include "tailrace.name" $) $.Release.Namespace }}
      tlsConfig:
        {{- mergeOverwrite (dict "serverName" $service) $monitoring.tlsConfig | toYaml | nindent 8 }}
      {{- end }}
      authorization:
        credentials: {name: {{ quote .name }}, key: {{ quote .key }}}
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  groups:
    {{- range list "files/rules.yml" "files/alerts.yml" }}
    {{- toYaml ($.Files.Get . | fromYaml).groups | nindent 4 }}
    {{- end }}
{{- end }}
