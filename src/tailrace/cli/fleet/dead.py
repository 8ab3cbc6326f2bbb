"""`tailrace dead`. Where a command takes ids, none stands for all."""

from __future__ import annotations

import asyncio
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import click
import msgspec
from rich.console import Console

from tailrace.cli.common.exits import PARTLY_FAILED
from tailrace.cli.common.terminal import escape_controls
from tailrace.cli.fleet import formatting
from tailrace.cli.fleet.deployment import REDIS_ERRORS, Deployment
from tailrace.protocol import events
from tailrace.protocol.admin.client import ask_each, label
from tailrace.protocol.admin.dead_letters import DeadLetterEntry, DeadLetters, UnusableDeadLetter
from tailrace.protocol.admin.problems import counted
from tailrace.protocol.admin.reader import read_members
from tailrace.protocol.errors import SetupError
from tailrace.protocol.events import Event, Failed

FORMAT = 1
"""The version of the JSON that these commands print."""

_SHORT_ID = 12
_RESUME = "The letter is kept; the same command picks its retry up again."


async def list_letters(deployment: Deployment, as_json: bool) -> None:
    found, _ = await _every(deployment)
    letters = [letter.summary for letter in found]
    if as_json:
        click.echo(formatting.as_json({"format": FORMAT, "dead_letters": letters}, indent=2))
    elif letters:
        now = (await read_members([found[-1].admin])).time
        rows = (
            (each.id[:_SHORT_ID], each.model, formatting.duration(now - each.time), each.cause)
            for each in letters
        )
        columns = {"Id": "word", "Model": "name", "Age": "figure", "Cause": "name"}
        Console().print(formatting.ResponsiveTable(columns, rows))
    else:
        click.echo("There are no dead letters.")


async def show(deployment: Deployment, wanted: str) -> None:
    found, _ = await _every(deployment)
    letter = _choose(found, [wanted])[-1]
    try:
        job = await DeadLetters(letter.admin).job(letter)
    except UnusableDeadLetter as error:
        raise SetupError(f"Cannot show {letter.summary.id}: {error}") from None
    click.echo(formatting.as_json(_document(letter, task=job.task), indent=2))


async def delete(deployment: Deployment, ids: Sequence[str]) -> None:
    found, is_whole = await _every(deployment)
    letters = _choose(found, ids)
    for letter in letters:
        await DeadLetters(letter.admin).delete(letter)
    click.echo(f"Deleted {counted(len(letters), 'dead letter')}.")
    if not (ids or is_whole):
        raise click.exceptions.Exit(PARTLY_FAILED)


async def retry(
    deployment: Deployment, ids: Sequence[str], as_json: bool, queue_timeout: float
) -> None:
    found, is_whole = await _every(deployment)
    letters, answered = _choose(found, ids), 0
    for letter in letters:
        try:
            answered += await _retry(deployment, letter, as_json, queue_timeout)
        except UnusableDeadLetter as error:
            _print(letter, [Failed(400, "cannot_retry", f"It cannot run: {error}.")], as_json)
        except (asyncio.CancelledError, *REDIS_ERRORS):
            _say(_RESUME)
            raise
    _say(f"Answered and deleted {answered:,} of {counted(len(letters), 'dead letter')}.")
    if answered < len(letters) or not (ids or is_whole):
        raise click.exceptions.Exit(PARTLY_FAILED)


async def _every(deployment: Deployment) -> tuple[list[DeadLetterEntry], bool]:
    """The letters, oldest first, and whether every shard has given its own."""
    admins = await deployment.admins()
    found = await ask_each(admins, lambda admin: DeadLetters(admin).every())
    for shard in (admin.shard for admin in admins if admin not in found):
        _say(f"{label(shard.name, shard.master)} does not answer, so its letters are left out.")
    letters = sorted(chain(*found.values()), key=lambda each: each.summary.time)
    return letters, len(found) == len(admins)


async def _retry(
    deployment: Deployment, letter: DeadLetterEntry, as_json: bool, queue_timeout: float
) -> bool:
    store = DeadLetters(letter.admin)
    job_id, model = await store.start_retry(letter, queue_timeout), letter.summary.model
    _say(f"Retrying {letter.summary.id} as request {job_id}.")
    members = await read_members(await deployment.admins())
    if not any(each.model == members.queues.get(model) for each in members.workers):
        _say(f"No worker serves {model}; start one, or the retry ends at --queue-timeout.")
    log = await store.outcome(job_id)
    _print(letter, log, as_json)  # First, so that no interruption loses both letter and answer.
    if isinstance(log[-1], Failed):
        await store.keep(letter, job_id)
        return False
    await store.delete(letter)
    return True


def _print(letter: DeadLetterEntry, log: Sequence[Event], as_json: bool) -> None:
    failure = log[-1] if isinstance(log[-1], Failed) else None
    if failure and failure.code == "dead_letter":
        failure = Failed(failure.status, failure.code, "A worker died with it again.")
    choices = [] if failure else _choices_of(log)
    if as_json:
        error = failure and {"code": failure.code, "message": failure.message}
        click.echo(formatting.as_json(_document(letter, choices=choices, error=error)))
    elif failure:
        _say(f"{letter.summary.id} stays ({failure.code}). {failure.message}")
    else:
        click.echo(escape_controls("\n".join(_paragraphs(choices))))


def _document(letter: DeadLetterEntry, **more: object) -> dict[str, object]:
    return {"format": FORMAT} | msgspec.structs.asdict(letter.summary) | more


def _choose(letters: Sequence[DeadLetterEntry], ids: Sequence[str]) -> list[DeadLetterEntry]:
    """Every id is looked up before any is acted on."""
    chosen = set()
    for wanted in ids:
        found = {each.summary.id for each in letters if each.summary.id.startswith(wanted)}
        if not found or not wanted:
            raise SetupError(f"No dead letter has the id {wanted!r}; see `tailrace dead list`")
        if len(found) > 1:
            raise SetupError(f"Several dead letters' ids start with {wanted!r}; give more of one")
        chosen |= found
    return [each for each in letters if each.summary.id in chosen or not ids]


def _say(message: str) -> None:
    click.echo(formatting.one_line(message), err=True)


class _RetriedCall(msgspec.Struct):
    name: str
    arguments: str = ""


class _RetriedChoice(msgspec.Struct):
    """What a retried job said. Its client has gone, and with it the API to say it in."""

    reasoning: str = ""
    text: str = ""
    calls: list[_RetriedCall] = []
    finish_reason: str | None = None


def _choices_of(log: Sequence[Event]) -> list[_RetriedChoice]:
    """A job that generates nothing has each of its answers as the text of a choice."""
    choices: dict[int, _RetriedChoice] = defaultdict(_RetriedChoice)
    pieces: dict[tuple[int, str | int], list[str]] = defaultdict(list)
    for event in log:
        match event:
            case events.Text(index, text):
                pieces[index, "text"].append(text)
            case events.Reasoning(index, text):
                pieces[index, "reasoning"].append(text)
            case events.CallStart(index, _, _, name):
                choices[index].calls.append(_RetriedCall(name))
            case events.Arguments(index, call, text):
                pieces[index, call].append(text)
            case events.Finish(index, reason):
                choices[index].finish_reason = reason
            case events.Rendered(text):
                choices[0].text = text
            case events.Tokenized(ids):
                choices[0].text = " ".join(map(str, ids))
            case events.Pooled(index, values):
                numbers = struct.iter_unpack("<f", values)
                choices[index].text = " ".join(f"{number:.7g}" for (number,) in numbers)
            case events.TokenizerInfo(settings):
                choices[0].text = formatting.as_json(settings)
    for (index, part), texts in pieces.items():
        if isinstance(part, int):
            choices[index].calls[part].arguments = "".join(texts)
        else:
            setattr(choices[index], part, "".join(texts))
    return [choices[index] for index in sorted(choices)]


def _paragraphs(choices: Sequence[_RetriedChoice]) -> Iterator[str]:
    for index, choice in enumerate(choices):
        if len(choices) > 1:
            yield f"[choice {index}]"
        if choice.reasoning:
            yield f"[reasoning]\n{choice.reasoning}\n[answer]"
        if choice.text:
            yield choice.text
        for call in choice.calls:
            yield f"[call] {call.name} {call.arguments}"
        if choice.finish_reason == "length":
            yield "[cut off by its limit of tokens]"
