"""`tailrace retire`."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from tailrace.cli.fleet.deployment import Deployment
from tailrace.cli.fleet.formatting import say
from tailrace.protocol.admin.client import AdminClient, ask_all
from tailrace.protocol.admin.problems import counted
from tailrace.protocol.admin.reader import read_members
from tailrace.protocol.errors import SetupError
from tailrace.protocol.events import Failed
from tailrace.protocol.queue.cell import TICK, escape
from tailrace.protocol.records import final_record

_RETIRED = final_record(
    Failed(404, "model_not_found", "An operator has retired the model; see /v1/models.", "model")
)


async def retire(deployment: Deployment, wanted: str) -> None:
    admins = await deployment.admins()
    members = await read_members(admins)
    model = wanted if wanted in members.queued else members.queues.get(wanted)
    if model is None:
        raise SetupError(f"No model is named {wanted!r}; see `tailrace status`")
    ended = await _withdraw(admins, model)
    await asyncio.sleep(3 * TICK)  # Gateways go on admitting until they next read the names.
    ended += await _withdraw(admins, model)

    aliases = sorted(name for name, queue in members.queues.items() if queue == model != name)
    also = f" (also named {', '.join(aliases)})" if aliases else ""
    say(f"Retired {model}{also}, and ended {counted(ended, 'waiting job')}.")
    if expected := sorted({model, *aliases} & members.expected):
        say(
            f"Gateways still queue requests for {', '.join(expected)}; "
            "restart them without that --expect-model."
        )


async def _withdraw(admins: Sequence[AdminClient], model: str) -> int:
    """Remove the model's names and end its jobs, which it counts."""
    in_use = SetupError(
        f"{model!r} has a worker; stop its workers first, which `tailrace status` lists"
    )
    # A worker in any shard would come for the jobs of the others.
    if not all(await ask_all(admins, lambda admin: admin.run("retire", model, escape(model)))):
        raise in_use
    total = 0
    for admin in admins:
        left = True
        while left:
            if (reply := await admin.run("retire", model, escape(model), _RETIRED)) is None:
                raise in_use
            ended, left = reply
            total += ended
    return total
