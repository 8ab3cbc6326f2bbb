"""Two hosts on this machine: network namespaces, with a cable between them and no other way out."""

import contextlib
import ctypes
import shutil
import socket
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from tests.support.restarting import run_once

_CLONE_NEWNET = 0x40000000
_NOBODY = "02:00:00:00:00:99"  # A hardware address that neither end has.


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


def enter(name):
    """Moves the calling thread."""
    with Path("/run/netns", name).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def _run_in(name, main, arguments):
    enter(name)
    main(arguments)


class Host:
    def __init__(self, number):
        self.name = f"tailrace-{uuid.uuid4().hex[:8]}"
        self.address = f"192.0.2.{number + 1}"

    def running(self, main=run_once):
        """A `main` for a `Service` on this host."""
        return partial(_run_in, self.name, main)

    def connect(self, address, port, timeout=10):
        with ThreadPoolExecutor(1, initializer=enter, initargs=[self.name]) as thread:
            return thread.submit(socket.create_connection, (address, port), timeout).result()


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        if not shutil.which("ip"):
            pytest.skip("needs iproute2")
        self.hosts = first, second = Host(0), Host(1)
        for host in self.hosts:
            try:
                _ip(f"netns add {host.name}")
            except subprocess.CalledProcessError:
                pytest.skip("needs the privilege to make network namespaces")
            self.callback(_ip, f"netns delete {host.name}")
        _ip(f"link add cable netns {first.name} type veth peer name cable netns {second.name}")
        for host in self.hosts:
            _ip(f"-n {host.name} address add {host.address}/24 dev cable")
            _ip(f"-n {host.name} link set cable up")
            _ip(f"-n {host.name} link set lo up")

    @contextlib.contextmanager
    def cut(self):
        """Packets vanish, and neither host is told: no reset, and no loss of carrier."""
        ends = [*zip(self.hosts, reversed(self.hosts), strict=True)]
        for host, other in ends:
            _ip(f"-n {host.name} neighbour replace {other.address} lladdr {_NOBODY} dev cable")
        yield
        for host, other in ends:
            _ip(f"-n {host.name} neighbour delete {other.address} dev cable")
