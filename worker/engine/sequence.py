"""A sequence, and what its job gives the engine to steer it by."""

from __future__ import annotations

import hashlib
import itertools
import secrets
import sys
from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.sampling import Logprobs, TokenFilter
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.protocol.jobs import Priority, Sampling
from tailrace.worker.engine.penalties import TokenCounts, has_penalties
from tailrace.worker.models.adapters import AdapterWeights

_TABLE_KEYS = itertools.count()


class Controller(Protocol):
    """The receiver of one sequence's tokens. An exception in it fails that sequence alone."""

    def banned(self) -> Collection[int]:
        """Tokens that must not come next."""

    def accept(self, token: int, score: Logprobs | None) -> bool:
        """Take the next token. Returns whether it is the last."""

    def fail(self, error: Exception) -> None:
        """The sequence has left the engine before its end."""


class Guide(TokenFilter, Protocol):
    """A constraint on the next token, such as a grammar. Asking it changes nothing."""

    def forced_run(self) -> list[int]:
        """The token that must come next, if any, and those expected to be forced after it.

        `allows` and `mask` are asked only if there is none.
        """

    def filters_along(self, draft: list[int]) -> Iterable[TokenFilter | None]:
        """What would be allowed after each token of a draft."""


class Media(Protocol):
    """The images in a prompt.

    A block is an image whose tokens attend to each other, so that no step may end inside it.
    """

    longest_block: int

    def block_around(self, boundary: int) -> range:
        """The positions of the block that a step up to `boundary` would cut, or an empty range."""

    def digest(self, start: int, end: int) -> bytes:
        """A hash of what lies at these positions. Empty where there is only text."""

    def reach(self, start: int, end: int, deadline: float) -> int:
        """Encode until `time.monotonic()` passes `deadline`.

        Returns how far, from `start` up to `end`, `fill` can now go without encoding.
        """

    def fill(self, step: ForwardBatch, start: int, end: int) -> None:
        """Put embeddings and places into a step whose last tokens are those of these positions."""


@dataclass(eq=False, kw_only=True, slots=True, weakref_slot=True)
class Sequence:
    """One continuation of one prompt, and where its state lies in the cache."""

    tokens: list[int]  # The prompt, then whatever has been generated.
    prompt_length: int
    controller: Controller
    guide: Guide | None = None
    # Asked before each step while owners compete: whether its guide has had its share of time.
    must_rest: Callable[[], bool] | None = None
    media: Media | None = None
    adapter: AdapterWeights | None = None
    sampling: Sampling = field(default_factory=Sampling)  # `None` is neutral here.
    choice: int = 0  # Among those of its prompt. Keys the draws, with the seed and the position.
    logprobs: int | None = None  # How many alternatives to list for each token.
    priority: Priority = Priority.NORMAL
    owner: str = ""  # Whose share of the engine it uses.
    salt: str = ""
    max_length: int = sys.maxsize  # The controller is sure to end it at this many tokens.

    # A sequence may be scored instead of continued: its controller is then given the prompt's
    # own tokens, from the second on.
    scores_prompt: bool = False
    scored: int = 0

    # While the device is still drawing the next token: which of its step's draws that is.
    pending: int | None = None

    # Set by the cache manager. A sequence that waits holds nothing.
    computed: int = 0  # How many tokens the model has run, or has been told to.
    draft: list[int] = field(default_factory=list)  # Guesses that this step computes as well.
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    first_place: int = 0  # Past a RoPE switch, its tokens take rows of a second table from here on.
    key: int | None = None  # See `SequenceMetadata.key`.
    snapshot: int = NOWHERE  # The slot with the state at a page boundary. It is never written.
    source: int = NOWHERE  # The slot with the state at `computed`.
    target: int = NOWHERE  # The slot that the next step writes.

    # Set by the scheduler and by recovery.
    in_engine: bool = False
    cached: int | None = None  # Tokens that the cache and its tiers had when it first ran.
    arrival: int = 0
    last_step: int = 0
    isolate_until: int = 0  # The end of its part in a step that raised. Up to there it runs alone.

    counts: TokenCounts | None = field(init=False, default=None)  # If it has penalties.
    _hashes: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        if has_penalties(self.sampling):
            self.counts = TokenCounts(self.sampling, self.prompt_length)

    @property
    def length(self) -> int:
        """Counts a pending token."""
        return len(self.tokens) + (self.pending is not None)

    @property
    def is_ending(self) -> bool:
        """Whether the step in flight is sure to be its last."""
        if self.pending is None:
            return self.computed == len(self.tokens)
        return len(self.tokens) + 1 >= self.max_length

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_isolated(self) -> bool:
        return self.computed < self.isolate_until

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are needed, so that no cache can stand in for it."""
        return self.scored if self.scores_prompt else self.length - 1

    def wanted(self, start: int, end: int) -> range:
        """The positions of a span whose logits are needed. A scored prompt's last predicts none."""
        last = min(end, len(self.tokens) - 1) if self.scores_prompt else end
        return range(max(start, self.first_wanted), last)

    def span(self, start: int, end: int) -> SequenceMetadata:
        return SequenceMetadata(
            start, end - start, self.pages, self.window_pages, self.source, self.target, self.key
        )

    def renew_tables(self) -> None:
        """Pages that the model has already seen have been replaced."""
        self.key = next(_TABLE_KEYS)

    def unshare(self) -> None:
        """From now on its pages are equal to no other sequence's."""
        self.salt, self._hashes = secrets.token_hex(), []

    def move_to(self, first_place: int) -> None:
        """From now on its pages equal only those of sequences that start at that place."""
        self.first_place, self._hashes = first_place, []

    def page_hash(self, index: int, page_size: int) -> bytes:
        """A full page's hash, of the salt, the adapter and every token up to the page's end."""
        if index >= len(self._hashes):
            self._hash_pages(index + 1, page_size)
        return self._hashes[index]

    def page_hashes(self, pages: range, page_size: int) -> list[bytes]:
        if pages:
            self.page_hash(pages[-1], page_size)
        return self._hashes[pages.start : pages.stop]

    def _hash_pages(self, count: int, page_size: int) -> None:
        hashes, first = self._hashes, len(self._hashes) * page_size
        packed = array("I", self.tokens[first : count * page_size]).tobytes()
        adapter = self.adapter.fingerprint.encode() if self.adapter else b""
        root = hashlib.blake2b(self.salt.encode(), key=adapter, person=self.first_place.to_bytes(8))
        digest = hashes[-1] if hashes else root.digest()
        for start in range(0, count * page_size - first, page_size):
            page = packed[4 * start : 4 * (start + page_size)]
            if self.media is not None:
                page += self.media.digest(first + start, first + start + page_size)
            digest = hashlib.blake2b(digest + page, digest_size=16).digest()
            hashes.append(digest)
