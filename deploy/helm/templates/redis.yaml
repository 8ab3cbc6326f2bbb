{{- if not .Values.redis.external.addresses }}
{{- $redis := .Values.redis }}
{{- $isCluster := $redis.cluster.enabled }}
{{- /* A name of its own, so that no node starts on the volume of one Redis. */}}
{{- $component := list . (ternary "redis-cluster" "redis" $isCluster) }}
{{- $nodes := include "tailrace.redisNodes" . | fromJsonArray }}
{{- $placement := dict }}
{{- if $isCluster }}
{{- $selector := dict "matchLabels" (include "tailrace.selector" $component | fromYaml) }}
{{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" $selector }}
{{- $placement = dict "topologySpreadConstraints" (list $spread) }}
{{- end }}
{{- $password := (include "tailrace.secrets" . | fromJson).redisPassword }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "tailrace.metadata" $component | nindent 2 }}
spec:
  {{- if $isCluster }}
  replicas: {{ len $nodes }}
  podManagementPolicy: Parallel
  minReadySeconds: 15 # For a restarted node to rejoin, before an upgrade stops the next.
  {{- else }}
  replicas: 1
  {{- end }}
  serviceName: {{ include "tailrace.name" . }}-{{ last $component }}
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
      {{- include "tailrace.podSpec" (list . 999 $placement $redis.podSpec) | nindent 6 }}
      containers:
        - name: redis
          image: {{ quote $redis.image }}
          # Redis reads its settings from standard input, so the password is in no process's arguments.
          command:
            - sh
            - -c
            - |
              password=$(printenv REDISCLI_AUTH | sed 's/[\\"]/\\&/g')
              {{- if $isCluster }}
              host=$HOSTNAME.{{ include "tailrace.redisDomain" . }}
              join_cluster() {
                {{- .Files.Get "files/join-cluster.sh" | trim | nindent 16 }}
              }
              join_cluster {{ int $redis.cluster.replicas }} "$host:6379" {{ join " " $nodes }} &
              {{- end }}
              exec redis-server - <<END
              requirepass "$password"
              port 6379
              dir /data
              appendonly yes
              save ""
              maxmemory {{ $redis.maxMemory }}
              maxmemory-policy noeviction
              {{- if $isCluster }}
              masterauth "$password"
              cluster-enabled yes
              cluster-node-timeout 5000
              cluster-require-full-coverage no
              cluster-announce-hostname $host
              cluster-preferred-endpoint-type hostname
              {{- end }}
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
  {{- if $isCluster }}
  clusterIP: None
  {{- end }}
  selector:
    {{- include "tailrace.selector" $component | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- if $isCluster }}
---
{{ include "tailrace.disruptionBudget" (append $component (len $nodes)) }}
{{- end }}
{{- end }}
