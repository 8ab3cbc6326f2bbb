"""The process in which checks run."""

from __future__ import annotations

import os
import pkgutil
import sys
from multiprocessing.connection import Connection
from typing import NoReturn

import structlog
from structlog.typing import EventDict

from tailrace.cli.doctor.findings import Finding
from tailrace.protocol.errors import SetupError


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)  # Or a compiler that we started would hide our death.
    link: Connection = Connection(descriptor)
    reported: list[EventDict] = []  # Two checks may run the same code.

    def report(_: object, level: str, entry: EventDict) -> NoReturn:
        """What a server would warn of in its log is a finding here."""
        if level == "warning" and entry not in reported:
            reported.append(dict(entry))
            event, reason = entry.pop("event"), entry.pop("reason", None)
            details = ", ".join(f"{name}={value}" for name, value in entry.items())
            found = Finding.of("warning", f"{event}: {reason}" if reason else event)
            message = found.message[:1].upper() + found.message[1:]
            link.send(Finding("warning", message + (details and f" ({details})"), found.remedy))
        raise structlog.DropEvent

    structlog.configure(processors=[report])
    while True:
        function, values = link.recv()
        try:
            for finding in pkgutil.resolve_name(function)(values):
                link.send(finding)
        except SetupError as error:
            link.send(Finding.of("failure", error))
        except Exception as error:
            link.send(f"{type(error).__name__}: {error}")
            continue
        link.send(None)


if __name__ == "__main__":
    main(int(sys.argv[1]))
