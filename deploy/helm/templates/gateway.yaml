{{- $gateway := .Values.gateway }}
{{- $component := list . "gateway" }}
{{- $secrets := include "tailrace.secrets" . | fromJson }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty $gateway.tlsSecret) }}
{{- /* A gateway stops listening at SIGTERM, and proxies need a moment to stop sending to it. */}}
{{- $leaving := 5 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  replicas: {{ int $gateway.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "tailrace.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tailrace.selector" $component | nindent 8 }}
      annotations:
        {{- include "tailrace.secretsChecksum" (list . "apiKey" "metricsKey" "redisPassword" "sentinelPassword") | nindent 8 }}
        {{- with $gateway.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
      {{- $_ := set $spread "labelSelector" (dict "matchLabels" (include "tailrace.selector" $component | fromYaml)) }}
      {{- include "tailrace.podSpec" (list . 10001 (dict "topologySpreadConstraints" (list $spread)) $gateway.podSpec) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $leaving $gateway.gracePeriod 10 }}
      containers:
        - name: gateway
          {{- include "tailrace.image" (list . "gateway") | nindent 10 }}
          command: [tailrace, gateway]
          args:
            {{- /* Without these, a request for a pool with no worker yet would get a 404, and never wake it. */}}
            {{- $expected := list }}
            {{- range include "tailrace.pools" . | fromJsonArray }}
            {{- $expected = append $expected .servedName }}
            {{- end }}
            {{- $ours := dict "host" "0.0.0.0" "port" 8000 "grace-period" $gateway.gracePeriod }}
            {{- if $secrets.keyFile }}
            {{- $_ = set $ours "key-file" "/etc/tailrace/keys/keys.toml" }}
            {{- end }}
            {{- if $gateway.tlsSecret }}
            {{- $_ = set $ours "ssl-certfile" "/etc/tailrace/tls/tls.crt" }}
            {{- $_ = set $ours "ssl-keyfile" "/etc/tailrace/tls/tls.key" }}
            {{- end }}
            {{- include "tailrace.arguments" (dict "expect-model" $expected) | trim | nindent 12 }}
            {{- include "tailrace.arguments" (mergeOverwrite $ours $gateway.flags) | trim | nindent 12 }}
          env:
            {{- include "tailrace.secretVariable" (list "API_KEYS" $secrets.apiKey.name $secrets.apiKey.key) | nindent 12 }}
            {{- with $secrets.metricsKey }}
            {{- include "tailrace.secretVariable" (list "METRICS_KEY" .name .key) | nindent 12 }}
            {{- end }}
            - name: TAILRACE_API_KEY
              value: $(API_KEYS){{ if $secrets.metricsKey }},$(METRICS_KEY){{ end }}
            {{- include "tailrace.variables" (list . $gateway) | nindent 12 }}
          ports:
            - {name: http, containerPort: 8000}
          # It does not listen while Redis loads its file, which it awaits for ten minutes.
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 330
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          # A restart would not bring Redis back, and would end streams that can outlast its absence.
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote $leaving }}]}
          resources:
            {{- toYaml $gateway.resources | nindent 12 }}
          {{- include "tailrace.containerSecurity" . | nindent 10 }}
          volumeMounts:
            {{- include "tailrace.mounts" (list . $gateway) | nindent 12 }}
            {{- /* With a subPath, the kubelet would never update the file. */}}
            {{- if $secrets.keyFile }}
            - {name: key-file, mountPath: /etc/tailrace/keys, readOnly: true}
            {{- end }}
            {{- if $gateway.tlsSecret }}
            - {name: gateway-tls, mountPath: /etc/tailrace/tls, readOnly: true}
            {{- end }}
      volumes:
        {{- include "tailrace.volumes" (list . $gateway) | nindent 8 }}
        {{- with $secrets.keyFile }}
        - name: key-file
          secret:
            secretName: {{ quote .name }}
            items: [{key: {{ quote .key }}, path: keys.toml}]
        {{- end }}
        {{- with $gateway.tlsSecret }}
        - name: gateway-tls
          secret:
            secretName: {{ quote . }}
            items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "tailrace.selector" $component | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http, appProtocol: {{ lower $scheme }}}
---
{{ include "tailrace.disruptionBudget" (append $component $gateway.replicas) }}
