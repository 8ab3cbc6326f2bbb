"""Sends a sequence's state through the tiers, as an engine would, and goes on from it elsewhere."""

import itertools

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.offload.interface import Action, Group, Transfer
from tests.support.processes import wait_until

DEVICE, HOST = Capacity(6, 6, 4), Capacity(5, 5, 3)
PREFIX = 32  # Tokens, in two pages.
# The blocks of each group that hold the prefix, in each of its places.
FIRST = {Group.PAGES: [3, 1], Group.WINDOW_PAGES: [0, 4], Group.SLOTS: [2]}
SECOND = {Group.PAGES: [0, 4], Group.WINDOW_PAGES: [2, 1], Group.SLOTS: [1]}
ON_HOST = {Group.PAGES: [4, 0], Group.WINDOW_PAGES: [1, 2], Group.SLOTS: [2]}

_numbers = itertools.count()


class Mover:
    """An executor of `model` that has run a step, and its transfers."""

    def __init__(self, model, disk=None):
        self.execute = model.executor(DEVICE, 1)
        self.prefill(SECOND, first_token=100)
        self.transfers = model.transfers(self.execute, HOST, disk)
        sizes = model.footprint.page, model.footprint.window_page, model.footprint.slot
        self.groups = list(itertools.compress(Group, sizes))

    def prefill(self, place, first_token=3):
        pages, window_pages, (slot,) = place.values()
        span = SequenceMetadata(0, PREFIX, pages, window_pages, NOWHERE, slot)
        self.execute(ForwardBatch(list(range(first_token, first_token + PREFIX)), [span], []))

    def next_logits(self, place):
        pages, window_pages, (slot,) = place.values()
        span = SequenceMetadata(PREFIX, 1, [*pages, 5], [*window_pages, 5], slot, 3)
        return self.execute(ForwardBatch([7], [span], [0])).to("cpu", copy=True)

    def move(self, action, place=FIRST):
        """Whether each block of the prefix was moved."""
        ended = []
        for group in self.groups:
            keys = [bytes([index]) * 16 for index in range(len(place[group]))]
            blocks = place[group], ON_HOST[group], keys
            self.transfers.start(Transfer(next(_numbers), action, group, *blocks))
        wait_until(lambda: ended.extend(self.transfers.poll()) or len(ended) == len(self.groups))
        return [done for outcome in sorted(ended) for done in outcome.done]

    def save(self):
        """Takes the prefix to the host, and returns the logits that follow it."""
        self.prefill(FIRST)
        assert all(self.move(Action.TO_HOST))
        logits = self.next_logits(FIRST)
        self.prefill(FIRST, first_token=200)
        return logits

    def restore(self):
        assert all(self.move(Action.TO_DEVICE, SECOND))
        return self.next_logits(SECOND)
