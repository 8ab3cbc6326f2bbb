"""A real Redis Cluster, which forms in about two seconds."""

import contextlib
import shutil

import redis

from tailrace.protocol.queue.cluster import SLOTS
from tests.support.processes import Process, free_port, wait_until


class ClusterNode(Process):
    """`host` has an `address`, and the `name` of a network namespace. `client` is for this node."""

    def __init__(self, folder, arguments, program, host=None, tls=None):
        folder.mkdir(parents=True)
        self.address = host.address if host else "127.0.0.1"
        ports = set()
        while len(ports) < 2:
            ports.add(free_port())
        self.port, self.bus_port = ports
        self.endpoint = f"{self.address}:{self.port}"
        self.url = f"redis://{self.endpoint}"
        listen = ["--port", self.port]
        if tls:
            certificate, key = tls
            self.url = f"rediss://{self.endpoint}?ssl_ca_certs={certificate}"
            listen = ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            listen += ["--tls-cert-file", certificate, "--tls-key-file", key]
            listen += ["--tls-ca-cert-file", certificate, "--tls-cluster", "yes"]
            listen += ["--tls-replication", "yes"]
        self.client = redis.Redis.from_url(self.url, socket_timeout=10)
        command = [program, *listen, "--bind", self.address, "--dir", folder, "--save", ""]
        command += ["--cluster-enabled", "yes", "--cluster-port", self.bus_port]
        command += ["--cluster-node-timeout", 60_000, "--cluster-require-full-coverage", "no"]
        command += ["--cluster-allow-replica-migration", "no", "--repl-diskless-sync-delay", 0]
        command += ["--protected-mode", "no", *arguments]
        if host:
            command = ["ip", "netns", "exec", host.name, *command]
        super().__init__(command, folder / "redis.log")
        self.id = self.cluster("MYID").decode()

    def start(self):
        super().start()
        self.wait_until(self._answers)

    def cluster(self, *words):
        return self.client.execute_command("CLUSTER", *words)

    @property
    def is_master(self):
        return self.client.role()[0] == b"master"

    def owner(self, slot):
        """The id of the master that this node takes to have `slot`."""
        ranges = self.cluster("SLOTS")
        return next((x[2][2].decode() for x in ranges if x[0] <= slot <= x[1]), None)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class RedisCluster(contextlib.ExitStack):
    """Masters with equal shares of the slots, and `replicas` for each.

    No node is failed over by itself unless `arguments` set a shorter `--cluster-node-timeout`.
    `hosts` has one for each node, masters first, and the caller must be able to reach them.
    """

    def __init__(self, folder, *arguments, masters=3, replicas=0, program=None, hosts=(), tls=None):
        super().__init__()
        self._folder, self._arguments, self._tls = folder, arguments, tls
        self._program = program or shutil.which("redis-server") or "valkey-server"
        self.nodes = []
        try:
            self._form(masters, list(hosts) or [None] * masters * (1 + replicas))
        except BaseException:
            self.close()
            raise
        self.url = self.nodes[0].url

    @property
    def running(self):
        return [node for node in self.nodes if node.popen.poll() is None]

    @property
    def masters(self):
        return [node for node in self.running if node.is_master]

    def master_of(self, slot):
        return wait_until(lambda: next((x for x in self.masters if x.owner(slot) == x.id), None))

    def replicas_of(self, master):
        follows = [b"slave", master.address.encode(), master.port]
        return [node for node in self.running if node.client.role()[:3] == follows]

    def add_master(self, host=None):
        """One with no slots."""
        node = self._start(host)
        self._meet()
        self._wait_until_up()
        return node

    def fail_over(self, master, *how):
        """Promote its replica, and return that. `how` may be FORCE or TAKEOVER."""
        replica = self.replicas_of(master)[0]
        replica.cluster("FAILOVER", *how)
        wait_until(lambda: replica.is_master)
        return replica

    def move_slot_atomically(self, slot, target):
        """As Valkey 9 can."""
        self.master_of(slot).cluster("MIGRATESLOTS", "SLOTSRANGE", slot, slot, "NODE", target.id)
        wait_until(lambda: all(node.owner(slot) == target.id for node in self.masters))

    def move_slot(self, slot, target):
        with self.moving_slot(slot, target):
            pass

    @contextlib.contextmanager
    def moving_slot(self, slot, target):
        """Move it key by key, as redis-cli does. The block runs with half of its keys moved."""
        source = self.master_of(slot)

        def migrate(count):
            if keys := source.cluster("GETKEYSINSLOT", slot, count):
                source.client.migrate(target.address, target.port, keys, 0, 10_000)
            return keys

        target.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.cluster("SETSLOT", slot, "MIGRATING", target.id)
        migrate(source.cluster("COUNTKEYSINSLOT", slot) // 2)
        try:
            yield
        finally:
            while migrate(1000):
                pass
            for node in dict.fromkeys([target, source, *self.masters]):
                node.cluster("SETSLOT", slot, "NODE", target.id)

    def _start(self, host):
        folder = self._folder / f"node-{len(self.nodes)}"
        node = ClusterNode(folder, self._arguments, self._program, host, self._tls)
        self.nodes.append(self.enter_context(node))
        return node

    def _form(self, masters, hosts):
        for number, host in enumerate(hosts):
            node = self._start(host)
            node.cluster("SET-CONFIG-EPOCH", number + 1)
            if number < masters:
                share = number * SLOTS // masters, (number + 1) * SLOTS // masters - 1
                node.cluster("ADDSLOTSRANGE", *share)
        self._meet()
        for number, node in enumerate(self.nodes[masters:]):
            node.cluster("REPLICATE", self.nodes[number % masters].id)
        for node in self.nodes[masters:]:
            wait_until(lambda x=node: x.client.info("replication")["master_link_status"] == "up")
        self._meet()  # Or the news of who is a replica would wait for gossip.
        self._wait_until_up()

    def _meet(self):
        def knows_all(node):
            known = node.cluster("NODES").decode()
            return "handshake" not in known and all(other.id in known for other in self.running)

        for node in self.running:
            for other in self.running:
                if other is not node:
                    node.cluster("MEET", other.address, other.port, other.bus_port)
        wait_until(lambda: all(map(knows_all, self.running)))

    def _wait_until_up(self):
        def is_up(node):
            state = node.cluster("INFO")
            return b"cluster_state:ok" in state and b"slots_ok:%d" % SLOTS in state

        wait_until(lambda: all(map(is_up, self.running)))
