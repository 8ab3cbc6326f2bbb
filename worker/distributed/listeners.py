"""Shuts strangers out of the ports that Gloo and NCCL open, which would accept any caller.

A socket filter has Linux drop their packets, and needs no privilege. A connection keeps the filter
that its listener had when it was made.
"""

import ctypes
import os
import socket
import struct
from collections.abc import Collection, Iterator
from ipaddress import ip_address

import psutil

_SO_ATTACH_FILTER = 26
_LOAD_WORD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06  # Of classic BPF.
_DROP, _KEEP = 0, 0xFFFFFFFF
_IP_HEADER = 2**32 - 0x100000  # SKF_NET_OFF
_SOURCE = {4: _IP_HEADER + 12, 6: _IP_HEADER + 8}  # By the version of IP.

_Instruction = tuple[int, int, int, int]  # Its code, its jumps if true and if false, its operand.


class NewListeners:
    """The TCP listeners that this process opens from now on."""

    def __init__(self) -> None:
        self._earlier = _listeners()

    def admit_only(self, addresses: Collection[str]) -> None:
        """Applies to those that are open by now."""
        for descriptor in _listeners() - self._earlier:
            try:
                listener = socket.socket(fileno=os.dup(descriptor))
            except OSError:  # Its owner has closed it meanwhile.
                continue
            with listener:
                version = 4 if listener.family == socket.AF_INET else 6
                _attach(listener, [*_program(addresses, version)])


def _listeners() -> set[int]:
    connections = psutil.Process().net_connections("tcp")
    return {each.fd for each in connections if each.status == psutil.CONN_LISTEN}


def _program(addresses: Collection[str], version: int) -> Iterator[_Instruction]:
    for address in {each for each in map(ip_address, addresses) if each.version == version}:
        words = [word for (word,) in struct.iter_unpack("!I", address.packed)]
        for index, word in enumerate(words):
            yield _LOAD_WORD, 0, 0, _SOURCE[version] + 4 * index
            yield _JUMP_IF_EQUAL, 0, 2 * (len(words) - index) - 1, word  # To the next address.
        yield _RETURN, 0, 0, _KEEP
    yield _RETURN, 0, 0, _DROP


def _attach(listener: socket.socket, program: list[_Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    reference = struct.pack("HP", len(program), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, reference)
