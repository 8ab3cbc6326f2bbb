"""What a run gives the engine to steer each of its sequences by."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

from tailrace.protocol.events import Scored
from tailrace.worker.choice import ChoiceState
from tailrace.worker.engine.grammar import GrammarError, Matcher
from tailrace.worker.engine.sequence import Logprobs, Sequence


class Owner(Protocol):
    def describe(self, score: Logprobs) -> Scored: ...

    def prompt_scored(self, index: int, scores: list[Scored]) -> None: ...

    def fail(self, error: BaseException) -> None: ...


class GenerationController:
    """A choice's controller, and its guide if it has a grammar or a thinking budget."""

    def __init__(self, owner: Owner, choice: ChoiceState, matcher: Matcher | None) -> None:
        self.sequence: Sequence | None = None  # Set if its cached tokens count as the choice's.
        self._owner = owner
        self._choice = choice
        self._matcher = matcher

    @property
    def guides(self) -> bool:
        return self._matcher is not None or self._choice.budget is not None

    def forced(self) -> int | None:
        return next(iter(self.forced_run()), None)

    def forced_run(self) -> list[int]:
        if self._matcher and (run := self._matcher.forced_run()):
            return run
        due = self._choice.budget.due if self._choice.budget else []
        return due if due and self.allows(due[0]) else []

    def allows(self, token: int) -> bool:
        return self._matcher is None or self._matcher.allows(token)

    def mask(self) -> bytes | None:
        return self._matcher.mask() if self._matcher else None

    def banned(self) -> Collection[int]:
        return self._choice.banned()

    def accept(self, token: int, score: Logprobs | None) -> bool:
        if self._matcher and not self._choice.is_stop(token):
            self._matcher.consume([token])
        if self.sequence and not self._choice.tokens:
            self._choice.cached_tokens = self.sequence.cached or 0
        self._choice.push(token, (self._owner.describe(score),) if score else ())
        return self._choice.finished

    def fail(self, error: Exception) -> None:
        # A broken matcher allows no token, which is all that the engine knows of it.
        cause = self._matcher and self._matcher.error
        self._owner.fail(GrammarError(cause) if cause else error)


class ScoringController:
    def __init__(self, owner: Owner, prompt: int, length: int) -> None:
        self._owner = owner
        self._prompt = prompt
        self._length = length
        self._scores: list[Scored] = []

    def banned(self) -> Collection[int]:
        return ()

    def accept(self, token: int, score: Logprobs | None) -> bool:
        assert score is not None
        self._scores.append(self._owner.describe(score))  # All at the end would stall that step.
        if finished := len(self._scores) == self._length - 1:
            self._owner.prompt_scored(self._prompt, self._scores)
        return finished

    def fail(self, error: Exception) -> None:
        self._owner.fail(error)
