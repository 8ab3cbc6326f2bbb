"""A supervisor of three shell loops, which note in `events` when they start and stop."""

from pathlib import Path

from tailrace.cli.serve.supervisor import ChildProcess, Service, ServiceRole, Supervisor
from tailrace.logs import configure_logging

LOOP = """
trap 'echo "stop $0" >> events; [ -e "stuck-$0" ] || exit' TERM
echo "start $0" >> events
[ -e "broken-$0" ] && exit 3
sleep 600 &
touch "ready-$0"
while :; do sleep 0.02; done
"""


def service(role):
    name = role.name.lower()
    ready = Path(f"ready-{name}")

    def spawn():
        ready.unlink(missing_ok=True)
        return ChildProcess(["sh", "-c", LOOP, name])

    return Service(
        role=role, spawn=spawn, is_ready=ready.exists, failure=SystemExit, stop_timeout=600
    )


configure_logging()
with Supervisor() as supervisor:
    for role in (ServiceRole.REDIS, ServiceRole.GATEWAY, ServiceRole.WORKER):
        supervisor.start(service(role))
    print("all ready", flush=True)
    supervisor.watch()
