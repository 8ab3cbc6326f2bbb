"""The processes that run one model together, and how they combine their results."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

# gloo's own sum takes several round trips, which pay only where there is much to send.
_MOST_BYTES_SENT_WHOLE = 1 << 18


@dataclass(frozen=True)
class Ranks:
    """One process's place in the default group of `torch.distributed`.

    Every rank must make the same calls in the same order, with contiguous tensors of one shape.
    On a GPU an exchange of tensors takes its place in the current stream, and the host goes on.
    """

    rank: int = 0
    size: int = 1
    nodes: int = 1  # Machines, each with as many of the ranks.

    @property
    def node_size(self) -> int:
        return self.size // self.nodes

    def share(self, count: int, unit: int = 1) -> range:
        """This rank's run of `count` things, which starts at a multiple of `unit`."""
        units = -(-count // unit)
        start, stop = (units * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return range(start, min(stop, count))

    def sum(self, x: Tensor) -> None:
        """In place. Every rank gets the same bits, or their routers could pick other experts."""
        if not x.numel():
            return
        if not x.is_cpu or (self.size > 2 and x.nbytes > _MOST_BYTES_SENT_WHOLE):
            distributed.all_reduce(x)
            return
        parts = [x if rank == self.rank else torch.empty_like(x) for rank in range(self.size)]
        peers = [rank for rank in range(self.size) if rank != self.rank]
        # Sends go first: the other way round, many exchanges stall for a whole time slice.
        _wait(
            *(distributed.isend(x, peer) for peer in peers),
            *(distributed.irecv(parts[peer], peer) for peer in peers),
        )
        torch.add(sum(parts[1:-1], parts[0]), parts[-1], out=x)

    def gather(self, x: Tensor, *others: Tensor) -> None:
        """Only rank 0 gives `others`, and gets in them the `x` of each other rank in turn."""
        if not x.numel():
            return
        if not x.is_cpu:
            distributed.gather(x, None if self.rank else [x, *others], dst=0)
        elif self.rank:  # gloo's own gather copies everything twice, on another thread.
            _wait(distributed.isend(x, 0))
        else:
            _wait(*(distributed.irecv(part, peer) for peer, part in enumerate(others, 1)))

    def broadcast(self, x: Tensor) -> None:
        """In place, from rank 0."""
        if not x.is_cpu:
            distributed.broadcast(x, src=0)
        elif self.rank:
            _wait(distributed.irecv(x, 0))
        else:
            _wait(*(distributed.isend(x, peer) for peer in range(1, self.size)))

    def agree(self, yes: bool) -> bool:
        """Whether all ranks say yes. It goes through gloo, so a GPU's state does not matter."""
        votes = torch.tensor([int(yes)])
        distributed.all_reduce(votes)
        return int(votes) == self.size


ALONE = Ranks()


def _wait(*requests: distributed.Work | None) -> None:
    for request in requests:
        assert request is not None  # Only a process outside the group gets none.
        request.wait()
