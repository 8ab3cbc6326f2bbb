"""`POST /v1/completions`."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from tailrace.gateway.apis.common.api import Api, ParsedRequest, ReplyMeta
from tailrace.gateway.apis.common.options import (
    Alternatives,
    ConstraintFields,
    TokenId,
    parse_constraint,
)
from tailrace.gateway.apis.common.unsupported import (
    NEUTRAL_VALUES_IN_COMPLETIONS,
    refuse_unsupported,
)
from tailrace.gateway.apis.openai.choices import (
    ChoiceBuffer,
    ChoicesOptions,
    ChoicesReply,
    ChoicesView,
    TextOffsets,
    completion_logprobs,
    make_choice,
    prompt_offsets,
)
from tailrace.gateway.http.bodies import Json, convert, invalid, load, openai_error
from tailrace.gateway.http.limits import MAX_CHOICES
from tailrace.protocol.jobs import Prompt, RawText, RawTokens, Steering

_Tokens = Annotated[tuple[TokenId, ...], Meta(min_length=1)]


class _CompletionBody(ChoicesOptions, kw_only=True):
    prompt: str | Annotated[list[TokenId | str | _Tokens], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0)] = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True


def parse(data: bytes) -> ParsedRequest[ChoicesView]:
    fields = load(data)
    body = convert(fields, _CompletionBody)
    refuse_unsupported(fields)
    refuse_unsupported(fields, NEUTRAL_VALUES_IN_COMPLETIONS)
    return body.generate(
        _prompts(body),
        Steering(constraint=parse_constraint(fields)),
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
        echo=body.echo,
    )


def _prompts(body: _CompletionBody) -> tuple[Prompt, ...]:
    items = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if ids := [item for item in items if isinstance(item, int)]:
        if len(ids) < len(items):
            raise invalid("prompt", "a list holds either token ids or whole prompts, not both")
        return (RawTokens(tuple(ids)),)
    if len(items) * body.n > MAX_CHOICES:
        reason = f"{len(items)} prompts with 'n' = {body.n} make more than {MAX_CHOICES} choices"
        raise invalid("prompt", reason)
    return tuple(
        RawText(item, body.add_special_tokens) if isinstance(item, str) else RawTokens(item)
        for item in items
        if not isinstance(item, int)
    )


class CompletionReply(ChoicesReply):
    """A plain completion, whole or in chunks."""

    ID_PREFIX = "cmpl-"
    WHOLE_OBJECT = CHUNK_OBJECT = "text_completion"

    def __init__(self, meta: ReplyMeta, view: ChoicesView) -> None:
        super().__init__(meta, view)
        self._offsets: dict[int, TextOffsets] = {}  # Of the choices that have begun.

    def deltas(self, buffer: ChoiceBuffer) -> list[Json]:
        return [self._take(buffer)]

    def choice(self, buffer: ChoiceBuffer) -> Json:
        return self._take(buffer) | self.prompt_logprobs(buffer.index // self.accepted.n)

    def _take(self, buffer: ChoiceBuffer) -> Json:
        echo = None if buffer.index in self._offsets else self._begin(buffer.index)
        top = self.accepted.reporting.logprobs
        logprobs = None if top is None else self._logprobs(buffer, echo, top)
        return make_choice(buffer, "text", (echo or "") + buffer.take_text(), logprobs)

    def _begin(self, choice: int) -> str | None:
        """Returns the prompt, if it is to be echoed."""
        accepted = self.accepted
        echo = accepted.echoes[choice // accepted.n] if accepted.reporting.echo else None
        self._offsets[choice] = TextOffsets(len(echo or ""))
        return echo

    def _logprobs(self, buffer: ChoiceBuffer, echo: str | None, top: int) -> Json:
        # Harnesses drop the generated tokens by their number, so even an end token is listed.
        entries = buffer.scores.take()
        scores = [entry.scored for entry in entries]
        offsets = [self._offsets[buffer.index].advance(entry.shown) for entry in entries]
        if echo is not None:
            before = self.prompt_scores[buffer.index // self.accepted.n]
            scores, offsets = [*before, *scores], prompt_offsets(before, echo) + offsets
        return completion_logprobs(scores, offsets, top)


API = Api(
    parse=parse,
    reads=(_CompletionBody, ConstraintFields),
    whole=CompletionReply.fold,
    stream=CompletionReply,
    error=openai_error,
    view_type=ChoicesView,
)
