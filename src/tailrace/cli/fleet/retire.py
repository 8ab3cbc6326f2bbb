"""`tailrace retire`."""

from __future__ import annotations

import asyncio

from tailrace.cli.fleet.deployment import Deployment
from tailrace.cli.fleet.formatting import say
from tailrace.protocol.admin.client import AdminClient
from tailrace.protocol.admin.reader import counted, read_members
from tailrace.protocol.errors import SetupError
from tailrace.protocol.events import Failed
from tailrace.protocol.queue.cell import TICK, escape
from tailrace.protocol.records import final_record

_RETIRED = final_record(
    Failed(404, "model_not_found", "An operator has retired the model; see /v1/models.", "model")
)


async def retire(deployment: Deployment, wanted: str) -> None:
    admin = deployment.admin
    members = await read_members(admin)
    model = wanted if wanted in members.queued_bytes else members.queues.get(wanted)
    if model is None:
        raise SetupError(f"No model is named {wanted!r}; see `tailrace status`")
    ended = await _withdraw(admin, model)
    await asyncio.sleep(3 * TICK)  # Gateways go on admitting until they next read the names.
    ended += await _withdraw(admin, model)

    aliases = sorted(name for name, queue in members.queues.items() if queue == model != name)
    also = f" (also named {', '.join(aliases)})" if aliases else ""
    say(f"Retired {model}{also}, and ended {counted(ended, 'waiting job')}.")
    if expected := sorted({model, *aliases} & members.expected):
        say(
            f"Gateways still queue requests for {', '.join(expected)}; "
            "restart them without that --expect-model."
        )


async def _withdraw(admin: AdminClient, model: str) -> int:
    """Remove the model's names and end its jobs, which it counts."""
    total, left = 0, True
    while left:
        reply = await admin.run("retire", model, escape(model), _RETIRED)
        if reply is None:
            raise SetupError(
                f"{model!r} has a worker; stop its workers first, which `tailrace status` lists"
            )
        ended, left = reply
        total += ended
    return total
