{{- if not .Values.redis.external.addresses }}
{{- $redis := .Values.redis }}
{{- $component := list . "redis" }}
{{- $password := (include "tailrace.secrets" . | fromJson).redisPassword }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "tailrace.name" . }}-redis
  selector:
    matchLabels:
      {{- include "tailrace.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "tailrace.selector" $component | nindent 8 }}
      annotations:
        {{- include "tailrace.secretsChecksum" (list . "redisPassword") | nindent 8 }}
    spec:
      {{- include "tailrace.podSpec" (list . 999 $redis.podSpec) | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          # Redis reads its settings from standard input, so the password is in no process's arguments.
          command:
            - sh
            - -c
            - |
              password=$(printenv REDISCLI_AUTH | sed 's/[\\"]/\\&/g')
              exec redis-server - <<END
              requirepass "$password"
              port 6379
              dir /data
              appendonly yes
              save ""
              maxmemory {{ $redis.maxMemory }}
              maxmemory-policy noeviction
              END
          env:
            {{- include "tailrace.secretVariable" (list "REDISCLI_AUTH" $password.name $password.key) | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [redis-cli, -e, ping]}
            periodSeconds: 2
            timeoutSeconds: 3
          # A ping fails for as long as Redis loads its file.
          livenessProbe:
            tcpSocket: {port: redis}
            failureThreshold: 6
          resources:
            {{- toYaml $redis.resources | nindent 12 }}
          {{- include "tailrace.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        {{- include "tailrace.claim" $redis | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  # Clients that start while Redis loads its file wait for it, if they can reach it.
  publishNotReadyAddresses: true
  selector:
    {{- include "tailrace.selector" $component | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
