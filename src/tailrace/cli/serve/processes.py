"""`tailrace gateway --processes N`: several gateway processes on one port, and their supervisor."""

from __future__ import annotations

from tailrace.cli.common.options import Values, build_settings
from tailrace.cli.serve.command import service
from tailrace.cli.serve.supervisor import Service, ServiceRole, Supervisor
from tailrace.gateway.http.access import check_settings
from tailrace.gateway.http.processes import GatewayProcess, gateway_processes
from tailrace.gateway.settings import GatewaySettings


def run(values: Values) -> None:
    settings = build_settings(GatewaySettings, values)
    check_settings(settings)
    # The sockets are closed before the drain, or new connections would wait where nobody accepts.
    with Supervisor() as supervisor, gateway_processes(settings) as processes:
        first, *others = (_service(settings, values, process) for process in processes)
        supervisor.start(first)  # Alone, so that a fault of the setup is reported once.
        supervisor.start(*others)
        supervisor.watch()


def _service(settings: GatewaySettings, values: Values, process: GatewayProcess) -> Service:
    table, number = process.table, process.number
    return service(
        ServiceRole.GATEWAY,
        settings,
        values,
        is_ready=lambda: bool(table.pids[number]),
        before_spawn=lambda: table.set_pid(number, 0),
        process=process,
    )
