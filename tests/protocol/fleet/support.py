from tailrace.protocol.jobs import encode_job
from tailrace.protocol.keys import Keys

RELEASED_REPORT = {
    "model": "m",
    "host": "alpha",
    "pid": 7,
    "draining": False,
    "jobs": 0,
    "sequences": 0,
    "max_sequences": 8,
    "pages": 100,
    "free_pages": 75,
    "preemptions": 0,
}
"""With the fields that the first release wrote."""


def beat(worker, **report):
    worker.announce()
    worker.heartbeat(8, RELEASED_REPORT | report)
    return worker


def kill_workers(hands, **options):
    """Until no job is left. Returns how many died."""
    deaths = 0
    while (worker := hands(**options)).claim_all():
        worker.heartbeat(0, alive=False)
        deaths += 1
    return deaths


def bury_as_released(client, cell, dead, queue="m", **fields):
    letter = {"id": dead.id, "format": 1, "job": encode_job(dead), "queue": queue}
    client.xadd(Keys(cell).dead_letters, letter | fields)
