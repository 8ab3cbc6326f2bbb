"""The engine with no model: each piece of state holds the prefix that it stands for."""

import random
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from hypothesis import strategies as st

from tailrace.kernels.interface.sampling import NO_TOKEN, DrawnTokens
from tailrace.kernels.interface.state import NOWHERE
from tailrace.protocol.jobs import Priority
from tailrace.worker.engine.cache.manager import KVCacheManager
from tailrace.worker.engine.engine import Engine
from tailrace.worker.engine.runner import ForwardOutput
from tailrace.worker.engine.sampling import Sampler
from tailrace.worker.engine.scheduler import Scheduler, StepBudget
from tailrace.worker.engine.speculation.speculator import Speculator
from tailrace.worker.models.interface import Capacity
from tests.worker.engine.support import sequence

PAGE = 4
RAISES, POISONS = 98, 99  # Tokens: one makes its step raise, the other fills its state with NaN.
NAN = "NaN"


class Broken(BaseException):
    """Gets past the engine, which takes a failed assertion for a fault of the model."""


def require(condition, message):
    if not condition:
        raise Broken(message)


def successor(tokens):
    return sum(tokens) % 2


class Simulation:
    """Stands in for runner and device, and checks that each span reads its own prefix's state."""

    def __init__(
        self, pages=16, sequences=4, tokens=16, *, window_pages=0, window=0, slots=0, page=PAGE,
        private=False, max_length=0, proposer=None, cost=lambda rows: 1.0, runs_ahead=False,
        manager=KVCacheManager, **budget,
    ):  # fmt: skip
        budget = {"scored_tokens": 3} | budget
        self.capacity = Capacity(pages, window_pages, slots)
        self.page, self.window = page, window
        self.cache = manager(
            self.capacity, page, window=window, private_pages=private, step_tokens=tokens,
            max_length=max_length,
        )  # fmt: skip
        self.private = private
        if private:
            self.capacity = Capacity(0, window_pages, slots)
        self.scheduler = Scheduler(self.cache, StepBudget(sequences, tokens, **budget))
        self._budget = self.scheduler.budget
        self.time, self.cost = 0.0, cost  # Seconds, and those that a step of so many rows takes.
        speculator = Speculator(self.scheduler, proposer, lambda: self.time)
        self.backend = None
        parts = self.scheduler, self, Sampler(self._sample), speculator
        self.engine = Engine(Mock(counters=dict), *parts, runs_ahead=runs_ahead)
        self.memory = {}
        self.computed = 0
        self.fault = False  # The next step of several sequences raises halfway.
        self.late_fault = False  # The same, but it shows only when the tokens are read.
        self.fits = lambda batch: True  # Or the step runs out of memory halfway.
        self.spans = []
        self._batch = []
        self._prefixes = {}
        self._tables = {}
        self._unread = self._spoilt = None
        self._step_time = 0.0
        self._runs_ahead = runs_ahead

    def add(self, prompt, count=1, **fields):
        if fields.get("scores_prompt"):
            count = len(prompt) - 1
        self.engine.add(added := sequence(prompt, count, **fields))
        return added

    def ask(self, prompt, count=1, **fields):
        added = self.add(prompt, count, **fields)
        self.finish()
        return added

    def step(self):
        self._batch = []
        self.engine.step()
        budget = self._budget
        assert len(self._batch) <= budget.sequences
        assert sum(end - start for _, start, end in self._batch) <= budget.tokens
        self._check_pools()
        return self._batch

    def play(self, events):
        """Step after each event, and run to the end. Returns the sequences not aborted."""
        added = []
        for event in events:
            live = self.scheduler.sequences
            if isinstance(event, dict):
                added.append(self.add(**event))
            elif event == "fault":
                self.fault = True
            elif event == "late fault":
                self.late_fault = True
            elif event != "step" and live:
                added.remove(aborted := live[event % len(live)])
                self.engine.abort(aborted)
            self.step()
        self.finish()
        return added

    def finish(self, limit=3000):
        for _ in range(limit):
            if not self.scheduler.sequences:
                assert self.cache.available == self.cache.size
                return
            was_busy = self._unread or self._batch
            assert self.step() or (self._runs_ahead and was_busy)
        raise AssertionError("a sequence starves")

    def forward(self, batch, in_flight):
        """Each row of its logits is the token that is to be drawn from it."""
        self._batch += batch
        known = {s: s.tokens + self._pending(s, in_flight) + s.draft for s, _, _ in batch}
        parts = [(s, s.span(start, end)) for s, start, end in batch]
        written = [cell for _, span in parts for cell in self._writes(span)]
        require(len(set(written)) == len(written), "two spans write one place")
        for s, span in parts:
            is_due = span.start <= s.first_wanted or (s.scores_prompt and in_flight)
            require(span.length > 0 and is_due, "a span has no use")
            end = span.start + span.length
            require(end <= len(known[s]), "a span passes its tokens")
            require(end < self.cache.max_length, "a span passes the context")
            self._check_key(span)
        self.memory |= dict.fromkeys(set(written) - {("slot", span.source) for _, span in parts})
        logits, rows = [], []
        for s, span in parts:
            first = len(logits)
            logits += self._compute(s, span, known[s])
            rows.append(range(first, len(logits)))
        self._step_time = self.cost(sum(span.length for _, span in parts))
        if not self.fits(batch):
            self.memory |= dict.fromkeys(written)
            raise torch.OutOfMemoryError
        raises = any(RAISES in known[s][start:end] for s, start, end in batch)
        if raises or (self.fault and len(batch) > 1):
            self.fault = False
            self.memory |= dict.fromkeys(written)
            raise RuntimeError("a step failed")
        self._spoilt = written if self.late_fault and len(batch) > 1 else None
        return ForwardOutput(batch, logits, rows)

    def forward_without_state(self, batch, in_flight):
        """A quicker `forward` that checks nothing, and whose every token is 0."""
        self._step_time = self.cost(sum(end - start for _, start, end in batch))
        return ForwardOutput(batch, [0] * 32, [range(32)] * len(batch))

    def dummy_step(self, span):
        self.memory |= dict.fromkeys(self._writes(span))

    def _sample(self, logits, request):
        require(self._unread is None, "the sampler was called before its last tokens were read")
        tokens = [
            NO_TOKEN if logits[row] == NO_TOKEN else request.forced.get(draw, logits[row])
            for draw, row in enumerate(request.rows)
        ]
        seconds, spoilt = self._step_time, self._spoilt

        def read():
            self._unread = None
            self.time += seconds
            if spoilt:
                self.late_fault = False
                self.memory |= dict.fromkeys(spoilt)
                raise RuntimeError("a step had failed")
            return DrawnTokens(tokens, {})

        self._unread = SimpleNamespace(on_device=tokens, read=read)
        return self._unread

    def _pending(self, s, in_flight):
        if s.pending is None:
            return []
        require(in_flight is self._unread, "a pending token is not of the latest draws")
        return [max(0, in_flight.on_device[s.pending])]

    def _check_key(self, span):
        start, *before = self._tables.get(span.key, (0, (), ()))
        settled = min(start, span.start) // self.page
        for old, new in zip(before, (span.pages, span.window_pages), strict=True):
            pairs = zip(old[:settled], new, strict=False)
            require(all(now in (was, NOWHERE) for was, now in pairs), "a key outlived its tables")
        self._tables[span.key] = span.start, list(span.pages), list(span.window_pages)

    def _compute(self, s, span, known):
        end = span.start + span.length
        prefixes = self._prefixes_of(s, known)
        reads = self._cells(span, 0, span.start)
        if self.capacity.slots:
            require((span.source == NOWHERE) == (span.start == 0), "a span has the wrong source")
            reads |= {("slot", span.source): span.start - 1} if span.start else {}
        for cell, position in reads.items():
            require(self.memory.get(cell) == prefixes[position], f"{cell} is not of this prefix")
        self.memory |= {cell: prefixes[position] for cell, position in self._writes(span).items()}
        self.computed += span.length
        self.spans.append(span)
        # A kernel may let a draft's NaN into the rows before it.
        return [
            NO_TOKEN if prefixes[-1 if s.draft else at] is NAN else successor(known[: at + 1])
            for at in s.wanted(span.start, end)
        ]

    def _prefixes_of(self, s, known):
        prefixes = self._prefixes.setdefault(s, [])
        for token in known[len(prefixes) :]:
            before = prefixes[-1] if prefixes else s.salt
            prefixes.append(NAN if token == POISONS or before is NAN else hash((before, token)))
        self._prefixes[s] = prefixes[: len(s.tokens)]
        return prefixes

    def _writes(self, span):
        end = span.start + span.length
        cells = self._cells(span, span.start, end)
        if self.capacity.slots:
            require(0 <= span.target < self.capacity.slots, "a slot is out of range")
            cells["slot", span.target] = end - 1
        return cells

    def _cells(self, span, start, end):
        """Where these positions lie, of those that the span can see."""
        cells = {}
        for kind, first in (("pages", 0), ("window_pages", span.start + 1 - self.window)):
            if size := getattr(self.capacity, kind):
                table = getattr(span, kind)
                for position in range(max(start, first), end):
                    page = table[position // self.page]
                    require(0 <= page < size, "a page is out of range")
                    cells[kind, page, position % self.page] = position
        return cells

    def _check_pools(self):
        live = self.scheduler.sequences
        held = {("window", page) for s in live for page in s.window_pages}
        held |= {("slot", slot) for s in live for slot in (s.snapshot, s.source, s.target)}
        held |= {("full", page) for s in live for page in s.pages if self.capacity.pages}
        private = sum(len(s.pages) for s in live) * self.private
        in_use = private + sum(block != NOWHERE for _, block in held)
        assert self.cache.size - self.cache.available == in_use


MIXES = [
    "full",
    "window",
    "slots",
    "full window",
    "full slots",
    "window slots",
    "full window slots",
    "private slots",
]
TAIL = st.lists(st.sampled_from([0, 1] * 12 + [RAISES, POISONS]), max_size=6)
ARRIVAL = st.fixed_dictionaries(
    {
        "prompt": st.builds(lambda a, b: [0] * a + b, st.integers(2, 14), TAIL),
        "count": st.integers(1, 12),
        "priority": st.sampled_from(Priority),
        "owner": st.sampled_from("aabc"),
        "salt": st.sampled_from(["", "", "other"]),
        "scores_prompt": st.sampled_from([False, False, False, True]),
    }
)
_STEP = st.sampled_from(["step", "step", "step", "fault", "late fault"])
EVENT = ARRIVAL | ARRIVAL | _STEP | st.integers(0, 9)


def simulate(mix, pages=32, window_pages=32, window=6, slots=12, **budget):
    return Simulation(
        pages * ("full" in mix or "private" in mix),
        private="private" in mix,
        window_pages=window_pages * ("window" in mix),
        window=window,
        slots=slots * ("slots" in mix),
        **budget,
    )


class SlowMedia:
    """Takes three steps to encode what lies from position 8 on."""

    longest_block = 0

    def __init__(self, error=None):
        self.steps, self.error = 0, error

    def digest(self, start, end):
        return b"image" * (end > 8)

    def block_around(self, boundary):
        return range(boundary, boundary)

    def reach(self, start, end, deadline):
        if self.error:
            raise self.error
        self.steps += 1
        return end if self.steps > 3 else min(end, 8)


class Seer:
    """Knows the simulation's tokens, and gets a share of them wrong."""

    def __init__(self, errors=0.0, length=8, wrong=(7,), seed=0):
        self.errors, self.length, self.wrong = errors, length, wrong
        self.known = set()
        self._random = random.Random(seed)

    def odds(self, sequence):
        self.known.add(sequence)
        return [(1 - self.errors) ** depth for depth in range(1, self.length + 1)]

    def propose(self, wanted):
        return {sequence: self._draft(sequence.tokens, count) for sequence, count in wanted.items()}

    def forget(self, sequence):
        self.known.discard(sequence)

    def _draft(self, tokens, count):
        draft = []
        for _ in range(count):
            errs = self._random.random() < self.errors
            draft.append(self._random.choice(self.wrong) if errs else successor(tokens + draft))
        return draft
