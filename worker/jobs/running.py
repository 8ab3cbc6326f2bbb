"""A claimed job: its log replayed, its choices in the engine, and its new events recorded."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future, wait

import structlog

from tailrace.kernels.interface.sampling import Logprobs, TokenFilter, TokenLogprob
from tailrace.protocol.events import (
    Accepted,
    Candidate,
    Done,
    Event,
    Failed,
    Finish,
    PromptScores,
    Scored,
    Text,
    Tokens,
)
from tailrace.protocol.metrics.recording import InterTokenLatency
from tailrace.protocol.queue.consumer import Claim
from tailrace.protocol.records import BrokenLog
from tailrace.worker.engine.engine import Engine
from tailrace.worker.engine.sequence import Sequence
from tailrace.worker.jobs.choice import ChoiceState
from tailrace.worker.jobs.constraints import start_matchers
from tailrace.worker.jobs.images import open_media
from tailrace.worker.jobs.served import ServedModel
from tailrace.worker.text.grammar.matcher import GrammarError, GrammarMatcher

_IDLE_WAIT = 0.005  # Seconds that an engine with nothing else to do waits for a grammar.
_LARGEST_LOG = 128 * 2**20  # Redis refuses a string of four times this, and with it a whole commit.
_TOO_LARGE = Failed(
    400,
    "output_too_large",
    f"The output has passed {_LARGEST_LOG >> 20} MiB; ask for fewer choices, tokens or "
    "log-probabilities in one request.",
)

log = structlog.get_logger()


class RunningJob:
    """A job that this worker has claimed: it gives the engine sequences, and logs their events.

    A new job and one that is taken over start alike, by replaying whatever the log holds. Any
    thread may make one; its methods are for the engine's.
    """

    def __init__(
        self, claim: Claim, model: ServedModel, engine: Engine, latency: InterTokenLatency
    ) -> None:
        job, *logged = (event for record in claim.replay() for event in record.events)
        if not isinstance(job, Accepted):
            raise BrokenLog("the log does not begin with the accepted job")
        self.claim = claim
        self.job = job
        self.resumed = bool(logged)
        self._model = model
        self._engine = engine
        self._latency = latency
        self._started = time.monotonic()
        self._last_token: float | None = None  # When this worker last recorded one.
        self._events: list[Event] = []
        self._failure: Failed | None = None
        self._sequences: list[Sequence] = []
        self._scored_prompts: set[int] = set()
        self._compiling: Future[dict[int, GrammarMatcher]] | None = None
        self._matchers: dict[int, GrammarMatcher] = {}
        self._media = open_media(job, claim.image_data, model.vision) if job.images else {}
        self._choices = [
            ChoiceState(index, job, claim.job_id, model, self._events)
            for index in range(job.n * len(job.prompts))
        ]
        self._replay(logged)

    @property
    def waiting(self) -> int:
        """Choices that will join the engine once their grammar is ready."""
        return len(self._choices) if self._compiling else 0

    def start(self) -> None:
        if self.job.is_constrained:
            tokens = {c.index: c.tokens for c in self._choices if not c.finished}
            self._compiling = start_matchers(self.job, self._model, tokens)
        else:
            self._add_to_engine()

    def poll(self) -> None:
        """Call before each step. Joins the engine if the job's grammar has become ready."""
        if (compiling := self._compiling) is None:
            return
        if wait([compiling], 0 if self._engine.has_sequences else _IDLE_WAIT).done:
            self._compiling = None
            if error := compiling.exception():
                self.fail(error)
            else:
                self._matchers = compiling.result()
                if self._engine.backend.runs_ahead:  # Its sampler cannot try a token first.
                    for matcher in self._matchers.values():
                        matcher.pool = self._model.grammars.pool
                self._add_to_engine()

    def stop(self) -> None:
        """Takes the job out of the engine, and breaks its reference cycles.

        The collector cannot see how large a matcher or an image is, and would let hundreds pile up.
        """
        self._compiling = None
        for sequence in self._sequences:
            self._engine.abort(sequence)
            if isinstance(sequence.controller, GenerationController):
                sequence.controller.sequence = None
        self._sequences.clear()

    def record(self) -> None:
        """Add what has happened since the last call to the claim, as one record."""
        claim, events = self.claim, self._events
        if self._failure:
            events.append(self._failure)
        elif events and type(events[-1]) is Finish and all(c.finished for c in self._choices):
            events.append(self._usage())
        elif len(claim.log) > _LARGEST_LOG:
            events.append(_TOO_LARGE)
        if events and not claim.complete:
            before = claim.usage.generated_tokens
            try:
                claim.add(events)
            except Exception as error:
                claim.add([self._failure_from(error)])
            if tokens := claim.usage.generated_tokens - before:
                self._time_tokens(tokens)
        events.clear()

    def summary(self) -> dict[str, object]:
        """For the log. The tokens are the whole job's, and the seconds are this worker's."""
        usage = self.claim.usage
        return {
            **self.claim.log_fields,
            "outcome": usage.outcome or None,
            "prompt_tokens": sum(map(len, self.job.prompts)),
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.generated_tokens,
            "seconds": round(time.monotonic() - self._started, 3),
        }

    def texts(self) -> dict[str, list[str]]:
        """What the model read and wrote, markers and all."""
        decode = self._model.tokenizer.decode
        return {
            "prompts": [decode(prompt) for prompt in self.job.prompts],
            "outputs": [decode(choice.tokens) for choice in self._choices],
        }

    def prompt_scored(self, index: int, scores: list[Scored]) -> None:
        first = Logprobs(TokenLogprob(self.job.prompts[index][0], 0.0, 0), [])
        self._events.append(PromptScores(index, (self.describe(first), *scores)))
        self._scored_prompts.add(index)
        self._generate(index)

    def describe(self, score: Logprobs) -> Scored:
        piece = self._model.tokenizer.piece
        own, *top = (Candidate(i, piece(i), p, rank) for i, p, rank in [score.chosen, *score.top])
        return Scored(own, tuple(top))

    def choice_finished(self, choice: ChoiceState) -> None:
        sink = choice.reader.sink
        if sink.malformed or sink.undeclared:
            log.warning(
                "the model wrote malformed markup or called an undeclared tool",
                **self.claim.log_fields,
                choice=choice.index,
                malformed=sink.malformed,
                undeclared=sink.undeclared,
            )

    def fail(self, error: BaseException) -> None:
        self._failure = self._failure_from(error)

    def _failure_from(self, error: BaseException) -> Failed:
        if isinstance(error, GrammarError):
            log.warning("a constraint failed", **self.claim.log_fields)
            return Failed(400, "constraint_failed", f"The constraint failed: {error}")
        log.error("generation failed", exc_info=error, **self.claim.log_fields)
        cause = str(error) if isinstance(error, FloatingPointError) else type(error).__name__
        return Failed(500, "generation_failed", f"Generation failed: {cause}.")

    def _add_to_engine(self) -> None:
        for index, prompt in enumerate(self.job.prompts):
            if self.job.reporting.prompt_logprobs is None or index in self._scored_prompts:
                self._generate(index)
            elif len(prompt) == 1:
                self.prompt_scored(index, [])
            else:
                scoring = ScoringController(self, index, len(prompt))
                self._add(scoring, index, self.job.reporting.prompt_logprobs)

    def _time_tokens(self, tokens: int) -> None:
        """Tokens that one step gives a choice, as with drafts, share that step's time."""
        before, self._last_token = self._last_token, time.monotonic()
        if before is not None:
            gap = self._last_token - before
            if tokens > 1:
                gap *= len({e.choice for e in self._events if type(e) is Tokens}) / tokens
            self._latency.observe("batch" if self.claim.batch else "online", gap, tokens)

    def _replay(self, logged: list[Event]) -> None:
        for event in logged:
            if isinstance(event, Tokens):
                choice = self._choices[event.choice]
                choice.cached_tokens += event.cached_tokens
                (token,) = event.ids
                choice.push(token, event.scores)
            elif isinstance(event, PromptScores):
                self._events.append(event)
                self._scored_prompts.add(event.prompt)
                self._finish_empty(event.prompt)
        if list(map(_comparable, self._events)) != list(map(_comparable, logged)):
            raise BrokenLog("this worker would have logged other events for the same tokens")
        self._events.clear()

    def _choices_of(self, prompt: int) -> list[ChoiceState]:
        return self._choices[prompt * self.job.n : (prompt + 1) * self.job.n]

    def _finish_empty(self, prompt: int) -> None:
        for choice in self._choices_of(prompt):
            if not choice.finished and choice.max_tokens == 0:
                choice.finish("length")

    def _generate(self, prompt: int) -> None:
        self._finish_empty(prompt)
        for choice in self._choices_of(prompt):
            if not choice.finished:
                matcher = self._matchers.get(choice.index)
                controller = GenerationController(self, choice, matcher)
                sequence = self._add(controller, prompt, self.job.reporting.logprobs)
                sequence.tokens += choice.tokens
                sequence.max_length = min(
                    sequence.max_length, len(choice.prompt) + choice.max_tokens
                )
                sequence.choice = choice.index % self.job.n
                sequence.guide = controller if matcher or choice.budget else None
                # A hit on what scoring has just computed does not count as cached tokens.
                if prompt not in self._scored_prompts:
                    controller.sequence = sequence

    def _add(
        self,
        controller: GenerationController | ScoringController,
        prompt: int,
        logprobs: int | None,
    ) -> Sequence:
        sequence = Sequence(
            tokens=list(self.job.prompts[prompt]),
            prompt_length=len(self.job.prompts[prompt]),
            media=self._media.get(prompt),
            controller=controller,
            sampling=self.job.sampling,
            logprobs=logprobs,
            priority=self.job.priority,
            owner=self.claim.owner,
            salt=self.job.cache_salt,
            scores_prompt=isinstance(controller, ScoringController),
        )
        self._sequences.append(sequence)
        self._engine.add(sequence)
        return sequence

    def _usage(self) -> Done:
        return Done(
            prompt_tokens=sum(map(len, self.job.prompts)),
            cached_tokens=sum(choice.cached_tokens for choice in self._choices[:: self.job.n]),
            completion_tokens=sum(len(choice.tokens) for choice in self._choices),
            reasoning_tokens=sum(choice.reader.reasoning_tokens for choice in self._choices),
        )


class GenerationController:
    """The engine's `Controller` of one choice, and its `Guide` under a grammar or a budget."""

    def __init__(
        self, owner: RunningJob, choice: ChoiceState, matcher: GrammarMatcher | None
    ) -> None:
        self.sequence: Sequence | None = None  # Set if its cached tokens count as the choice's.
        self._owner = owner
        self._choice = choice
        self._matcher = matcher

    def forced_run(self) -> list[int]:
        if self._matcher and (run := self._matcher.forced_run()):
            return run
        due = self._choice.budget.due if self._choice.budget else []
        return due if due and self.allows(due[0]) else []

    def allows(self, token: int) -> bool:
        return self._matcher is None or self._matcher.allows(token)

    def mask(self) -> bytes | None:
        return self._matcher.mask() if self._matcher else None

    def filters_along(self, draft: list[int]) -> Iterable[TokenFilter | None]:
        return self._matcher.filters_along(draft) if self._matcher else [None] * len(draft)

    def banned(self) -> Collection[int]:
        return self._choice.banned()

    def accept(self, token: int, score: Logprobs | None) -> bool:
        choice = self._choice
        if self._matcher and token not in choice.stop_ids:
            self._matcher.consume((token,))
        if not choice.tokens and self.sequence:
            choice.cached_tokens = self.sequence.cached or 0
        choice.push(token, (self._owner.describe(score),) if score else ())
        if choice.finished:
            self._owner.choice_finished(choice)
        return choice.finished

    def fail(self, error: Exception) -> None:
        # A broken matcher allows no token, which is all that the engine knows of it.
        cause = self._matcher and self._matcher.error
        self._owner.fail(GrammarError(cause) if cause else error)


class ScoringController:
    """The engine's `Controller` of a prompt whose log-probabilities were asked for."""

    def __init__(self, owner: RunningJob, prompt: int, length: int) -> None:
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


def _comparable(event: Event) -> Event:
    """What two workers must agree on. Logs of the first release do not give a text's source."""
    return Text(event.choice, event.text) if isinstance(event, Text) else event
