# Runs beside each node of a Redis Cluster as it starts, in Compose and in the Helm chart.
# Takes the number of replicas for each master, this node's HOST:PORT, and every node's.
replicas=$1 self=$2
shift 2

ask() {
  node=$1
  shift
  redis-cli -h "${node%:*}" -p "${node##*:}" "$@" 2>/dev/null | tr -d '\r'
}

await() {
  until [ "$(ask "$1" ping)" = PONG ]; do sleep 0.2; done
}

is_alone() {
  ask "$1" cluster info | grep -qx cluster_known_nodes:1
}

await "$self"
if ! is_alone "$self"; then
  # Nodes remember each other by IP address, and containers may all have come back with new ones.
  for other; do
    (
      await "$other"
      address=$(ask "$other" client info | sed -E 's/.* laddr=\[?([^] ]*)\]?:[0-9]+ .*/\1/')
      is_alone "$other" || ask "$self" cluster meet "$address" "${other##*:}"
    ) &
  done
  wait
elif [ "$self" = "$1" ]; then
  for other; do await "$other"; done
  # It refuses if any node holds data or knows another, so a lost volume starts no second cluster.
  while is_alone "$self"; do
    redis-cli --cluster create "$@" --cluster-replicas "$replicas" --cluster-yes || sleep 5
  done
fi
