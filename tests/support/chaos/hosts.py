"""Hosts on this machine, each with a network namespace, a clock and a small disk of its own.

They live in a user namespace, so they need no root, and no packet can leave them.
"""

import asyncio
import contextlib
import ctypes
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.namespaces import enter
from tests.support.processes import clean_env

# All that a command starts in it ends with that command, which ends with its caller.
SANDBOX = [
    *("setpriv", "--pdeathsig", "KILL"),
    *("unshare", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"),
]

_ROUTER = "router"
_LINK = "address 02:00:00:00:00:01 arp off"  # On every end, so that a frame is valid on any.
_EVERY_PROTOCOL = 3
_SOL_PACKET, _PACKET_VNET_HDR = 263, 15  # The header carries checksums that are yet to be made.
_DESTINATION = slice(40, 44)  # After that header, Ethernet's, and 16 bytes of IP's.


def _run(*words):
    subprocess.run(" ".join(map(str, words)).split(), check=True)


def _ip(namespace, *commands):
    where = ["-n", namespace] if namespace else []
    subprocess.run(["ip", *where, "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _in_router(function):
    with ThreadPoolExecutor(1, initializer=enter, initargs=[_ROUTER]) as thread:
        return thread.submit(function).result()


def build_clock(folder):
    """The library that the sandbox must preload."""
    library, source = folder / "clock.so", Path(__file__).with_name("clock.cpp")
    subprocess.run(["g++", "-O1", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def move_to(name):
    """For a fork, whose environment is already that host's."""
    enter(name)
    ctypes.CDLL(None).follow_host_clock()


class Host:
    """One machine. Its name is also that of its namespace, and of its port on the router."""

    def __init__(self, name, address, folder):
        self.name, self.address = name, address
        self.addresses = {address}
        self.log = folder / f"{name}.log"
        self.disk = Path("/run", name)
        self.disk.mkdir()
        _run("mount -t tmpfs -o size=1g disk", self.disk)
        self._clock = self.disk.with_suffix(".clock")
        self._clock.write_bytes(bytes(8))
        self.env = clean_env(HOST_CLOCK=str(self._clock))

    def skew_clock(self, seconds):
        with self._clock.open("r+b") as file:
            file.write(bytes(ctypes.c_int64(seconds)))

    @contextlib.contextmanager
    def full_disk(self):
        """The disk shrinks to what it holds."""
        while True:
            usage = os.statvfs(self.disk)
            size = (usage.f_blocks - usage.f_bfree + 256) * usage.f_frsize
            shrink = ["mount", "-o", f"remount,size={size}", self.disk]
            if not subprocess.run(shrink, check=False).returncode:  # Or it has grown meanwhile.
                break
        ballast = self.disk / "ballast"
        with ballast.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(2**16))
        yield
        _run("mount -o remount,size=1g", self.disk)
        ballast.unlink()


class Network:
    """Hosts around one router. The first, `clients`, is the namespace of this process."""

    def __init__(self, folder):
        self._folder = folder
        self._hosts = []
        self._cuts = []
        self._rules = 0
        _run("mount -t tmpfs run /run")
        _ip(None, f"netns add {_ROUTER}")
        _in_router(self._forward)
        self.clients = self.add("clients", is_here=True)

    def add(self, name, is_here=False):
        host = Host(name, f"192.0.2.{len(self._hosts) + 1}", self._folder)
        self._hosts.append(host)
        _ip(None, f"netns attach {name} {os.getpid()}" if is_here else f"netns add {name}")
        _ip(
            _ROUTER,
            f"link add {name} type veth peer name cable netns {name}",
            f"link set {name} {_LINK} up",
            f"route add {host.address} dev {name}",
        )
        _ip(
            name,
            "link set lo up",
            f"link set cable {_LINK} up",
            f"address add {host.address}/24 dev cable",
        )
        return host

    def move(self, address, host):
        """Gives a floating address to `host`."""
        for other in self._hosts:
            if address in other.addresses:
                other.addresses.remove(address)
                _ip(other.name, f"address delete {address}/32 dev cable")
        host.addresses.add(address)
        _ip(host.name, f"address add {address}/32 dev cable")
        _ip(_ROUTER, f"route replace {address} dev {host.name}")

    def others(self, host):
        return [other for other in self._hosts if other is not host]

    @contextlib.contextmanager
    def cut(self, senders, receivers):
        """Packets in this direction vanish, and no host is told."""
        pairs = [(x.name, address) for x in senders for y in receivers for address in y.addresses]
        self._cuts.append(pairs)
        with self._dropping(f"iif {name} to {address}" for name, address in pairs):
            yield
        self._cuts.remove(pairs)

    @contextlib.contextmanager
    def impair(self, host, delay):
        """Each packet from `host` is late by `delay()` seconds, or lost if that gives `None`.

        This process carries them in the router's place, since not every kernel has netem.
        """
        loop, tap = asyncio.get_running_loop(), _in_router(lambda: self._tap(host))

        def deliver(frame):
            address = socket.inet_ntoa(frame[_DESTINATION])
            if tap.fileno() < 0 or any((host.name, address) in pairs for pairs in self._cuts):
                return
            for receiver in self._hosts:
                if address in receiver.addresses:
                    with contextlib.suppress(BlockingIOError):
                        tap.sendto(frame, (receiver.name, 0))

        def receive():
            with contextlib.suppress(BlockingIOError):
                while True:
                    frame, (_, _, kind, *_) = tap.recvfrom(2**17)
                    if kind == socket.PACKET_HOST and (seconds := delay()) is not None:
                        loop.call_later(seconds, deliver, frame)

        with tap, self._dropping([f"iif {host.name}"]):
            loop.add_reader(tap, receive)
            yield
            loop.remove_reader(tap)

    @contextlib.contextmanager
    def _dropping(self, selectors):
        self._rules += 1
        rules = [f"{selector} priority {self._rules} blackhole" for selector in selectors]
        _ip(_ROUTER, *(f"rule add {rule}" for rule in rules))
        yield
        _ip(_ROUTER, *(f"rule delete {rule}" for rule in rules))

    @staticmethod
    def _forward():
        """A check of the way back would make every cut one of both directions."""
        settings = {"ip_forward": 1, "conf/all/rp_filter": 0, "conf/default/rp_filter": 0}
        for name, value in settings.items():
            Path("/proc/sys/net/ipv4", name).write_text(str(value))

    @staticmethod
    def _tap(host):
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        tap.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        tap.bind((host.name, _EVERY_PROTOCOL))
        return tap
