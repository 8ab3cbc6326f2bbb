"""Compiles grammars with llguidance, and follows a choice's tokens through them."""

from __future__ import annotations

import hashlib
import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tailrace.worker.text.grammar.validation import explain
from tailrace.worker.text.tokenizer.tokenizer import Tokenizer
from tailrace.worker.utils.budget import CpuShares

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 64
_CACHED_CHARACTERS = 2**21  # A compiled grammar's size goes with that of its source.
_CACHED_SPELLINGS = 4096
_LONGEST_CACHED_SPELLING = 256  # Bytes.
_MASK_THREADS = 8
_FEWEST_SHARED = 32  # Masks. For fewer, waking the threads takes as long as they save.
_SLOW_MASKS = 0.001  # Seconds for each, though the threads share them.
_SHARE = 0.2  # Of the engine's thread, for one owner's slow grammars while others wait.
_BURST = 0.02  # Seconds.


class GrammarError(Exception):
    """A grammar does not compile, or is too complex to follow."""


class GrammarMatcher:
    """One choice's position in a grammar.

    llguidance's errors are permanent: after one, nothing is allowed and `consume` raises.
    """

    def __init__(self, matcher: LLMatcher) -> None:
        self.pool: MaskPool | None = None  # Set it only if every mask will be asked for.
        self._matcher = matcher
        self._run: list[int] | None = None
        self._mask: bytes | None = None

    @property
    def error(self) -> str:
        return explain(self._matcher.get_error())

    def forced_run(self) -> list[int]:
        if self._run is None:
            self._run = self._matcher.compute_ff_tokens()
            if self.pool and not self._run:
                self.pool.due.add(self)
        return self._run

    def allows(self, token: int) -> bool:
        """Agrees with the mask only where no token is forced: it takes any spelling of a text."""
        return self._matcher.validate_tokens([token]) == 1

    def mask(self) -> bytes:
        if self.pool and self.pool.due:
            self.pool.compute()
        mask = self._mask or self._matcher.compute_bitmask()
        return bytes(len(mask)) if self._matcher.is_error() else mask

    def filters_along(self, draft: list[int]) -> list[DraftFilter]:
        walk = _DraftWalk(self._matcher, draft)
        return [DraftFilter(walk, taken) for taken in range(1, len(draft) + 1)]

    def consume(self, tokens: Iterable[int]) -> None:
        self._run = self._mask = None
        if self.pool:
            self.pool.due.discard(self)
        for token in tokens:
            if not self._matcher.consume_token(token):
                raise GrammarError(self.error)


class _DraftWalk:
    """A copy of a matcher that follows a draft, since llguidance cannot roll back every grammar."""

    def __init__(self, start: LLMatcher, draft: list[int]) -> None:
        self._start = self._copy = start
        self._draft = draft
        self._taken = sys.maxsize

    def after(self, count: int) -> GrammarMatcher | None:
        """`None` if the grammar refuses one of these tokens, so that what follows is of no use."""
        if count < self._taken:
            self._copy, self._taken = self._start.deep_copy(), 0
        tokens, self._taken = self._draft[self._taken : count], count
        self._copy.consume_tokens(tokens)
        return None if self._copy.is_error() else GrammarMatcher(self._copy)


class DraftFilter(NamedTuple):
    """What a grammar would allow after so many tokens of a draft. Cheapest if asked in order."""

    walk: _DraftWalk
    taken: int

    def allows(self, token: int) -> bool:
        return (matcher := self.walk.after(self.taken)) is None or matcher.allows(token)

    def mask(self) -> bytes | None:
        matcher = self.walk.after(self.taken)
        return matcher.mask() if matcher else None


class MaskPool:
    """Threads that compute all the masks of a step, as soon as the first is asked for."""

    def __init__(self, vocab_size: int, threads: int) -> None:
        from llguidance import LLExecutor

        self.due: set[GrammarMatcher] = set()  # They have found that no token is forced.
        self._size = 4 * -(-vocab_size // 32)
        self._executor = LLExecutor(threads)
        self._was_slow = False

    def compute(self) -> None:
        due, self.due = self.due, set()
        if len(due) < _FEWEST_SHARED or self._was_slow:
            self._was_slow = False  # Computed one by one, they show whose grammar is at fault.
            return
        start = time.monotonic()
        masks = np.empty((len(due), self._size), np.uint8)
        rows = [(each._matcher, row) for row, each in enumerate(due)]
        self._executor.unsafe_compute_mask_ptr(rows, masks.ctypes.data, self._size, len(due))
        self._was_slow = time.monotonic() - start > _SLOW_MASKS * len(due)
        for each, mask in zip(due, masks, strict=True):
            each._mask = mask.tobytes()


class GrammarCompiler:
    """Compiles grammars for one vocabulary, and keeps the latest. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: Collection[int]) -> None:
        self.shares = CpuShares(_SHARE, _BURST)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_ids = stop_ids
        self._vocabulary: _MatcherVocabulary | None = None  # Most workers never need it.
        self._loading = threading.Lock()
        self._cache: OrderedDict[bytes, tuple[Future[LLMatcher], int]] = OrderedDict()
        self._lock = threading.Lock()

    @cached_property
    def pool(self) -> MaskPool:
        return MaskPool(self._vocab_size, min(os.cpu_count() or 1, _MASK_THREADS))

    def matcher(self, source: str) -> GrammarMatcher:
        """A matcher at the grammar's start. Slow for a new grammar: not for the engine's thread."""
        key = hashlib.blake2b(source.encode()).digest()
        fresh: Future[LLMatcher] = Future()
        with self._lock:
            compiled, _ = self._cache.setdefault(key, (fresh, len(source)))
            self._cache.move_to_end(key)
            self._trim()
        if compiled is fresh:
            try:
                fresh.set_result(self._compile(source))
            except BaseException as error:  # Even after a panic, nobody may be left waiting.
                with self._lock:
                    self._cache.pop(key, None)
                fresh.set_exception(error)
        return GrammarMatcher(compiled.result().deep_copy())

    def _compile(self, source: str) -> LLMatcher:
        from llguidance import LLMatcher, LLParserLimits

        if not self._stop_ids:
            raise GrammarError("the model has no end token, so an answer could never end")
        with self._loading:
            if self._vocabulary is None:
                self._vocabulary = _MatcherVocabulary(
                    self._tokenizer, self._vocab_size, self._stop_ids
                )
        limits = LLParserLimits(verbose_errors=False)  # Or they would quote a client's grammar.
        matcher = LLMatcher(self._vocabulary.loaded, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only now.
        if matcher.is_error():
            raise GrammarError(explain(matcher.get_error()))
        return matcher

    def _trim(self) -> None:
        while len(self._cache) > 1 and (
            len(self._cache) > _CACHED_GRAMMARS
            or sum(size for _, size in self._cache.values()) > _CACHED_CHARACTERS
        ):
            self._cache.popitem(last=False)


class _MatcherVocabulary:
    """Our own pieces, as `TokenizerWrapper` reads them, so that llguidance spells as we do."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Collection[int]) -> None:
        self.eos_token_id = min(stop_ids)
        # As many as the output head has. A padding id has no bytes, and is never allowed.
        self.tokens = [tokenizer.piece(id) for id in range(size)]
        self._tokenizer = tokenizer
        self._recall = lru_cache(_CACHED_SPELLINGS)(self._spell)
        self.special_token_ids = [id for id in tokenizer.marker_ids if id < size]

        from llguidance import LLTokenizer, TokenizerWrapper

        self.loaded: LLTokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(stop_ids))
        self.tokens.clear()  # llguidance has its own copy by now.

    def __call__(self, text: bytes) -> list[int]:
        """llguidance asks at every forced token, and a grammar forces the same few texts."""
        is_kept = len(text) <= _LONGEST_CACHED_SPELLING and not self.tokens
        return self._recall(text) if is_kept else self._spell(text)

    def _spell(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text: the tokenizer's own, wherever those do."""
        # SentencePiece puts a space before a text, but not after a line break within it.
        for lead in ("", "\n"):
            ids = self._tokenizer.encode(lead + text.decode(), add_special_tokens=False)
            if spelling := self._ending(ids, text):
                return spelling
        # The wrapper makes a trial call before llguidance is loaded.
        return [] if self.tokens else self.loaded.greedy_tokenize(text.decode())

    def _ending(self, ids: list[int], text: bytes) -> list[int]:
        start, left = len(ids), len(text)
        while start and left > 0:
            start -= 1
            left -= len(self._tokenizer.piece(ids[start]))
        ids = ids[start:]
        is_exact = b"".join(map(self._tokenizer.piece, ids)) == text
        return ids if is_exact and self._tokenizer.marker_ids.isdisjoint(ids) else []
