{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tailrace.metadata" (list $ "gateway") | nindent 2 }}
  {{- $backend := dict "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
  {{- with mergeOverwrite (ternary dict $backend (empty $.Values.gateway.tlsSecret)) (.annotations | default dict) }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ required "An Ingress needs ingress.host" .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "tailrace.name" $ }}-gateway
                port: {name: http}
{{- end }}
{{- end }}
