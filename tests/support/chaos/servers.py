"""The processes on the hosts: gateways, workers, and one Redis or a cluster, with replicas."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections import Counter
from functools import partial

import psutil
import redis.asyncio
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tests.support.chaos.hosts import move_to
from tests.support.forks import Fork
from tests.support.restarting import run_once

PATIENCE = 240  # Seconds, for anything to recover.
_NODE_TIMEOUT = 2000  # Milliseconds.
_STEP = 0.04  # Seconds. A tiny model would otherwise end most streams between two faults.
_PORT = 6379
_PROGRAM = shutil.which("redis-server") or "valkey-server"


async def until(condition):
    """Returns the first true result. A Redis that is away gives none."""
    async with asyncio.timeout(PATIENCE):
        while True:
            with contextlib.suppress(redis.ConnectionError):
                if result := await condition():
                    return result
            await asyncio.sleep(0.05)


def _serve(host_name, arguments):
    move_to(host_name)
    if arguments[0] == "worker":
        _slow_the_steps()
        _fork_the_followers()
    run_once(arguments)


def _slow_the_steps():
    from tailrace.worker.engine.runner import ModelRunner

    forward = ModelRunner.forward

    def slow(*arguments):
        time.sleep(_STEP)
        return forward(*arguments)

    ModelRunner.forward = slow


def _fork_the_followers():
    """A new interpreter would import torch at every restart."""
    from tailrace.worker.distributed import __main__ as follower
    from tailrace.worker.distributed import group

    popen = subprocess.Popen

    def follow(arguments, descriptor):
        os.closerange(3, descriptor)
        os.closerange(descriptor + 1, 1024)  # `Popen` takes this for the start of a program.
        follower.main(arguments)

    def start(command, **options):
        if command[: len(group.FOLLOWER)] == group.FOLLOWER:
            arguments = command[len(group.FOLLOWER) :]
            options["preexec_fn"] = partial(follow, arguments, *options["pass_fds"])
        return popen(command, **options)

    subprocess.Popen = start


class Service:
    """A gateway or a worker, which is started again whenever it ends."""

    def __init__(self, host, ready, *arguments):
        self.host = host
        self._ready = ready.encode()
        self._arguments = [str(argument) for argument in arguments]
        self._start()

    async def supervise(self):
        while True:
            if self.process.poll() is not None:
                self._start()
            await asyncio.sleep(0.05)

    async def ready(self):
        async def has_said_so():
            with self.host.log.open("rb") as log:
                log.seek(self._start_of_log)
                self._is_ready = self._is_ready or self._ready in log.read()
            return self._is_ready and self.process.poll() is None

        await until(has_said_so)

    async def end(self, number, in_follower=False):
        """Signals the process, or its second rank, and waits for the next."""
        process = self.process
        with contextlib.suppress(psutil.NoSuchProcess):
            leader = psutil.Process(process.pid)
            for victim in leader.children() if in_follower else [leader]:
                victim.send_signal(number)

        async def is_replaced():
            return self.process is not process

        await until(is_replaced)
        await self.ready()

    def signal(self, number):
        self.process.send_signal(number)

    def _start(self):
        host = self.host
        host.log.touch()
        self._start_of_log, self._is_ready = host.log.stat().st_size, False
        self.process = Fork(partial(_serve, host.name), self._arguments, host.log, host.env, "/run")


class RedisNode:
    """One server. `client` reaches it through a file, which no fault of the network touches."""

    def __init__(self, host, *options):
        self.host = host
        path = str(host.disk.with_suffix(".socket"))
        self.client = redis.asyncio.Redis(unix_socket_path=path, decode_responses=True)
        self._options = [
            *f"--unixsocket {path} --dir {host.disk} --protected-mode no".split(),
            # It writes before it answers, so only a failover can lose what it has acknowledged.
            *["--save", "", "--appendonly", "yes", "--appendfsync", "no"],
            *["--repl-diskless-sync-delay", "0", "--repl-ping-replica-period", "1"],
            *["--jemalloc-bg-thread", "no"],  # Its sleeps are timed by the kernel's time of day.
            *options,
        ]
        self.start()

    def start(self, *options):
        command = ["ip", "netns", "exec", self.host.name, _PROGRAM, *self._options, *options]
        with self.host.log.open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=self.host.env)

    def signal(self, number):
        self._process.send_signal(number)

    def kill(self):
        self._process.send_signal(signal.SIGKILL)
        self._process.wait()

    async def rewrite_file(self):
        """Redis 7.0 leaves a hole where a write was cut short, and would not start again."""

        async def is_written():
            state = await self.client.info("persistence")
            is_busy = state["aof_rewrite_in_progress"] or state["aof_rewrite_scheduled"]
            return state["aof_last_write_status"] == "ok" and not is_busy

        await until(is_written)
        with contextlib.suppress(redis.ResponseError):  # It has just begun one itself.
            await self.client.bgrewriteaof()
        await until(is_written)

    async def call(self, *words):
        return await self.client.execute_command(*words)


class Shard:
    """A master and its replica. `failovers` has a span of time for each unplanned one."""

    def __init__(self, master, replica):
        self.master, self.replica = self.nodes = master, replica
        self.failovers = []
        self._settled_at = time.monotonic()

    @property
    def host(self):
        return self.master.host

    def signal(self, number):
        self.master.signal(number)

    async def ready(self, planned=False):
        """Waits until one node follows the other, and both can write to their disks."""
        master, replica = await until(self._roles)
        if master is not self.master and not planned:
            self.failovers.append((self._settled_at, time.monotonic()))
        self.master, self.replica, self._settled_at = master, replica, time.monotonic()

    async def _roles(self):
        states = {node: await node.client.info() for node in self.nodes}
        master, replica = sorted(self.nodes, key=lambda node: states[node]["role"])
        is_whole = (
            states[master]["role"] == "master"
            and states[master].get("slave0", {}).get("state") == "online"
            and states[replica].get("master_link_status") == "up"
            and all(state["aof_last_write_status"] == "ok" for state in states.values())
            # A replica's file is whole only once it has been rewritten.
            and not states[replica]["aof_rewrite_in_progress"]
            and not states[replica]["aof_rewrite_scheduled"]
        )
        return is_whole and (master, replica)


class FloatingShard(Shard):
    """One Redis as a managed service runs it: its address moves to the replica that takes over."""

    ADDRESS = "192.0.2.100"

    def __init__(self, network):
        super().__init__(*(RedisNode(network.add(f"redis{number}")) for number in range(2)))
        self._network = network
        network.move(self.ADDRESS, self.host)

    async def form(self):
        await until(partial(self.replica.call, "REPLICAOF", self.host.address, _PORT))
        await self.ready()

    async def replace_dead_master(self):
        await self.replica.call("REPLICAOF", "NO", "ONE")
        self._network.move(self.ADDRESS, self.replica.host)
        self.master.start("--replicaof", self.replica.host.address, str(_PORT))

    async def hand_over(self):
        await self.master.call("FAILOVER")

        async def has_taken_over():
            return (await self.replica.client.info("replication"))["role"] == "master"

        await until(has_taken_over)
        self._network.move(self.ADDRESS, self.replica.host)


class ClusterShard(Shard):
    """One of a cluster's shards, whose failovers the cluster makes itself."""

    def __init__(self, network, number):
        options = f"--cluster-enabled yes --cluster-node-timeout {_NODE_TIMEOUT}"
        options += " --cluster-require-full-coverage no --cluster-allow-replica-migration no"
        options += " --cluster-replica-validity-factor 0"
        hosts = (network.add(f"redis{2 * number + offset}") for offset in range(2))
        # A node exits if it cannot save its view of the cluster, so that is on another disk.
        views = ((host, f"--cluster-config-file /run/{host.name}.conf") for host in hosts)
        super().__init__(*(RedisNode(host, *f"{options} {view}".split()) for host, view in views))

    async def replace_dead_master(self):
        await until(self._has_taken_over)
        self.master.start()

    async def hand_over(self):
        async def has_handed_over():
            """The replica drops an attempt after 5 s."""
            with contextlib.suppress(redis.ResponseError, TimeoutError):
                await self.replica.call("CLUSTER", "FAILOVER")
                async with asyncio.timeout(6):
                    await until(self._has_taken_over)
            return await self._has_taken_over()

        await until(has_handed_over)

    async def busy_slots(self):
        keys = await self.master.client.keys("tailrace:*")
        return Counter(key_slot(key.encode()) for key in keys)

    async def give(self, slot, other):
        """The steps of `redis-cli --cluster reshard`."""
        source, target = self.master, other.master
        source_id, target_id = [await x.call("CLUSTER", "MYID") for x in (source, target)]
        await target.call("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        await source.call("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := await source.call("CLUSTER", "GETKEYSINSLOT", slot, 100):
            place = target.host.address, _PORT, "", 0, PATIENCE * 1000
            await source.call("MIGRATE", *place, "REPLACE", "KEYS", *keys)
            await asyncio.sleep(0.05)
        for node in target, source:
            await node.call("CLUSTER", "SETSLOT", slot, "NODE", target_id)

    async def _has_taken_over(self):
        return (await self.replica.client.info("replication"))["role"] == "master"

    async def _roles(self):
        """A master that is thought to have failed may yet be replaced."""
        own = [f" {node.host.address}:" for node in self.nodes]
        for node in self.nodes:
            for line in (await node.call("CLUSTER", "NODES")).splitlines():
                if "fail" in line and any(address in line for address in own):
                    return None
            if "cluster_state:ok" not in await node.call("CLUSTER", "INFO"):
                return None
        return await super()._roles()


async def one_redis(network):
    """Returns its URL, and its one shard."""
    shard = FloatingShard(network)
    await shard.form()
    return f"redis://{shard.ADDRESS}", [shard]


async def cluster(network, masters=3):
    """Returns the URL of one node, and the shards."""
    shards = [ClusterShard(network, number) for number in range(masters)]
    nodes = [node for shard in shards for node in shard.nodes]
    for epoch, node in enumerate(nodes, 1):
        await until(partial(node.call, "CLUSTER", "SET-CONFIG-EPOCH", epoch))
    for number, shard in enumerate(shards):
        first, end = (REDIS_CLUSTER_HASH_SLOTS * n // masters for n in (number, number + 1))
        await shard.master.call("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
    for number, node in enumerate(nodes):
        for other in nodes[:number]:
            await node.call("CLUSTER", "MEET", other.host.address, _PORT)

    async def follows(shard):
        with contextlib.suppress(redis.ResponseError):  # It has yet to meet its master.
            master_id = await shard.master.call("CLUSTER", "MYID")
            return await shard.replica.call("CLUSTER", "REPLICATE", master_id)

    async def knows_all(node):
        slots = await node.call("CLUSTER", "SLOTS")
        return sum(len(servers) for _, _, *servers in slots) == len(nodes)

    for shard in shards:
        await until(partial(follows, shard))
    for node in nodes:
        await until(partial(knows_all, node))
    for shard in shards:
        await shard.ready()
    return f"redis://{nodes[0].host.address}", shards
