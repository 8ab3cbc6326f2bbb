"""The names of Redis keys and channels that Python uses. `lua/` has the rest."""

from __future__ import annotations

from urllib.parse import quote


class Keys:
    def __init__(self, cell: str) -> None:
        self.cell = cell
        self.prefix = f"tailrace:{{{cell}}}:"
        self.models = f"{self.prefix}models"
        self.workers = f"{self.prefix}workers"
        self.dead_letters = f"{self.prefix}dead"

    def queue(self, model: str) -> str:
        """A model's stream, and the channel that announces its new entries."""
        return f"{self.prefix}queue:{escape(model)}"

    def ready(self, pool: str) -> str:
        """The channel that announces a pool's prepared jobs."""
        return f"{self.prefix}ready:{pool}"

    def frames(self, gateway: str) -> str:
        return f"{self.prefix}frames:{gateway}"

    def drain(self, worker_id: str) -> str:
        """The channel on which an operator asks a worker to drain."""
        return f"{self.prefix}drain:{worker_id}"

    def dead_pictures(self, entry: str) -> str:
        return f"{self.prefix}album:{entry}"

    def job(self, job_id: str) -> str:
        return f"{self.prefix}job:{job_id}"

    def log(self, job_id: str) -> str:
        return f"{self.prefix}log:{job_id}"

    def totals(self, model: str) -> str:
        """The 1 is the version of its fields."""
        return f"{self.prefix}totals:1:{escape(model)}"

    def worker(self, worker_id: str) -> str:
        return f"{self.prefix}worker:{worker_id}"


def escape(name: str) -> str:
    """Make a name that a user chose safe as one part of a key."""
    return quote(name, safe="/")
