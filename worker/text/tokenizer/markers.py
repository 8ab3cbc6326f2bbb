"""Tokenizes a rendered chat so that only the markers that the template wrote count as markers.

A marker is a token that only the template may write. Before rendering, `Escaper` puts a tag after
each character of the client's that could become part of one. Afterwards the tags are taken out,
and their offsets tell `MarkerEncoder` which markers are mere text.

The tag is drawn anew for each rendering, so no text can hold it. It is plain ASCII without letters,
so `tojson`, `trim` and `upper` leave it whole. Most text gets none, and reaches the template as is.
"""

from __future__ import annotations

import hashlib
import re
import secrets
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import tokenizers

from tailrace.worker.text.tokenizer.tokenizer import Tokenizer, any_of
from tailrace.worker.utils.budget import checkpoint
from tailrace.worker.utils.memory import LRUCache

_MARKUP = re.compile(r"[^\w\s].*(?:[^\W_].*[^\w\s]|\|>)")
_COMMAND = re.compile(r"/\w+")
_SHORTEST = 2048  # Characters in a section.
_CACHED_TOKENS = 2**22  # Of four bytes each.


def new_tag() -> str:
    # The "!" occurs once, so a tag cannot overlap itself, and it sorts before letters and digits.
    return f"!{secrets.randbelow(10**24):024}"


def untag(rendered: str, tag: str) -> tuple[str, list[int]]:
    """The text without its tags, and the offsets of the characters that had one, in order."""
    parts = rendered.split(tag)
    return "".join(parts), [end - 1 for end in accumulate(map(len, parts[:-1]))]


class Escaper:
    """Tags whole markers, and the fragments that a template could join into one.

    `words` must reach the template unchanged, and `separators` are where it cuts text.
    """

    def __init__(
        self, markers: Iterable[str], words: Collection[str] = (), separators: Iterable[str] = ()
    ) -> None:
        # Matching ignores case, as a template may change it.
        folded = {marker.lower() for marker in markers}
        self._words = {word.lower() for word in words}
        self._longest = max(map(len, folded), default=0)
        self._all = "\0".join(folded)
        self._heads = {marker[:n] for marker in folded for n in range(1, len(marker))}
        self._tails = {marker[n:] for marker in folded for n in range(1, len(marker))}
        self._marker = re.compile(_trie_pattern(folded), re.IGNORECASE)
        self._opener = re.compile(_trie_pattern({marker[0] for marker in folded}), re.IGNORECASE)
        self._separator = re.compile(_trie_pattern(cuts := set(separators)))
        # Templates obey and delete a command such as `/think`, even where it is part of a path.
        command = _trie_pattern(set(filter(_COMMAND.fullmatch, cuts)))
        self._false_command = re.compile(rf"(?<=[\w/~]){command}|{command}\.?[\w/-]", re.ASCII)

    def escape(self, value: Any, tag: str) -> Any:
        """Escapes every string in a JSON value, keys included."""
        checkpoint()
        if isinstance(value, str):
            ends = sorted({offset + 1 for offset in self._offsets_to_tag(value)})
            return tag.join(value[start:end] for start, end in pairwise([0, *ends, len(value)]))
        if isinstance(value, dict):
            return {self.escape(key, tag): self.escape(item, tag) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, tag) for item in value]
        return value

    def _offsets_to_tag(self, text: str) -> Iterator[int]:
        yield from _starts(self._marker, text)
        yield from _starts(self._false_command, text)

        # Templates trim, so the edges are looked for inside any white space.
        core = text.strip()
        if not core or core.lower() in self._words:
            return
        start = text.index(core[0])
        end = start + len(core)
        opening = core[: self._longest].lower()
        if any(opening[:n] in self._tails for n in range(1, len(opening) + 1)):
            yield start
        if len(core) < self._longest and opening in self._all:
            yield end - 1
        yield from self._unfinished(text, end)
        for cut in _starts(self._separator, text):
            yield from self._unfinished(text, cut)

    def _unfinished(self, text: str, end: int) -> Iterator[int]:
        """Where a marker begins that is cut short at `end`."""
        for match in self._opener.finditer(text, max(0, end - self._longest), end):
            if text[match.start() : end].rstrip().lower() in self._heads:
                yield match.start()


def _starts(pattern: re.Pattern[str], text: str) -> Iterator[int]:
    """The start of every match, even overlapping. A look-ahead would hold the GIL far longer."""
    position = 0
    while position <= len(text) and (match := pattern.search(text, position)):
        checkpoint()
        yield match.start()
        position = match.start() + 1


def _trie_pattern(strings: Collection[str]) -> str:
    """A pattern for where any of `strings` begins: a trie, as there may be thousands."""
    if not strings:
        return "(?!)"
    if "" in strings:
        return ""
    if len(strings) == 1:
        return re.escape(*strings)
    branches = (
        re.escape(first) + _trie_pattern([string[1:] for string in group])
        for first, group in groupby(sorted(strings), key=lambda string: string[0])
    )
    return f"(?:{'|'.join(branches)})"


def markup_in(texts: Collection[str], tokenizer: Tokenizer) -> set[str]:
    """The added tokens that occur in `texts`, apart from those that are words or white space."""
    whole = "\0".join(texts)
    added = tokenizer.added_tokens.values()
    return {token for token in added if _MARKUP.fullmatch(token) and token in whole}


class MarkerEncoder:
    """Encodes a tagged prompt. Markers are the special tokens, and the added tokens in `extra`.

    The model's own tokenizer reads the prompt, so a clean one gets exactly its usual ids. Text
    between two true markers that holds an escaped one is read again, by a tokenizer without them.
    """

    def __init__(self, tokenizer: Tokenizer, extra: Collection[str] = ()) -> None:
        self._backend = backend = tokenizer.backend
        self.markers = {
            id: content
            for id, content in tokenizer.added_tokens.items()
            if id in tokenizer.special_ids or content in extra
        }
        self._plain = tokenizers.Tokenizer(backend.model)  # Shares the vocabulary's memory.
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        # Stands for the marker before a stretch, since SentencePiece treats a text's start apart.
        self._anchor = f"\0{secrets.token_hex(16)}"
        added = backend.get_added_tokens_decoder()
        kept = {id: token for id, token in added.items() if id not in self.markers}
        self._plain.add_tokens(
            [*kept.values(), tokenizers.AddedToken(self._anchor, normalized=False)]
        )
        self._true_ids = {self._plain.token_to_id(token.content): id for id, token in kept.items()}

    def encode(self, text: str, tagged: Sequence[int]) -> list[int]:
        """`tagged` holds, in order, offsets of characters that no true marker covers."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        ids: list[int] = encoding.ids
        result: list[int] = []
        first = offset = 0  # Where the current stretch begins, in `ids` and in `text`.
        escaped = False
        for index in [index for index, id in enumerate(ids) if id in self.markers]:
            span = encoding.token_to_chars(index)
            assert span is not None
            start, end = span
            marker = self.markers[ids[index]]
            # The span may include stripped white space. It lacks a marker that normalizing made.
            at = text.find(marker, start, end)
            if at < 0 or bisect_left(tagged, at) < bisect_left(tagged, at + len(marker)):
                escaped = True
                continue
            result += self.as_text(text, offset, start) if escaped else ids[first:index]
            result.append(ids[index])
            first, offset, escaped = index + 1, end, False
        return result + (self.as_text(text, offset, len(text)) if escaped else ids[first:])

    def as_text(self, text: str, start: int, end: int) -> list[int]:
        """A stretch of the text, with no marker among its tokens."""
        anchor = self._anchor if start else ""
        (encoding,) = self._plain.encode_batch([anchor + text[start:end]], add_special_tokens=False)
        model = self._plain.model
        unknown = getattr(model, "unk_token", None)
        tokens = zip(encoding.ids, encoding.tokens, strict=True)
        ids: list[int] = []
        for id, token in list(tokens)[bool(anchor) :]:
            if id in self._true_ids:
                ids.append(self._true_ids[id])
            elif id in self.markers and token != unknown:
                # Some vocabularies also hold their markers as ordinary pieces.
                ids += [part.id for character in token for part in model.tokenize(character)]
            else:
                ids.append(id)
        return ids


class SectionEncoder:
    """Encodes a long chat in sections, which it caches for the next turn. Threads may share it.

    The ids are those that `encoder` gives for the whole text. Sections also keep each call into the
    tokenizer short: its results are read and freed with the GIL held, which holds up the engine.
    """

    def __init__(self, encoder: MarkerEncoder, tokenizer: Tokenizer, used: Collection[str]) -> None:
        """`used` holds the tokens that the template is likely to write."""
        self._encoder = encoder
        markers = _split_markers(tokenizer, set(used) & set(encoder.markers.values()))
        self._split_marker = re.compile(any_of(markers))
        self._cache: LRUCache[bytes, array[int]] = LRUCache(_CACHED_TOKENS)

    def encode(self, text: str, tagged: Sequence[int], salt: str | None) -> list[int]:
        """Only texts with the same `salt` share sections, so timing reveals no other text."""
        ids: list[int] = []
        start = 0
        for end in (*self._cuts(text, tagged), len(text)):
            checkpoint()
            own = tagged[bisect_left(tagged, start) : bisect_left(tagged, end)]
            section = text[start:end], [offset - start for offset in own]
            if salt is None or end == len(text):  # The last section grows with the next turn.
                ids += self._encoder.encode(*section)
            else:
                ids += self._cached(*section, salt)
            start = end
        return ids

    def _cuts(self, text: str, tagged: Sequence[int]) -> Iterator[int]:
        """Each depends only on the text up to it, so a chat that grows keeps its cuts."""
        position = _SHORTEST
        while match := self._split_marker.search(text, position):
            position = match.end()
            if bisect_left(tagged, match.start()) == bisect_left(tagged, match.end()):
                yield match.start()
                position += _SHORTEST

    def _cached(self, text: str, tagged: list[int], salt: str) -> array[int]:
        name = hashlib.blake2b(f"{salt!r}{tagged}{text}".encode(), digest_size=16).digest()
        if (ids := self._cache.get(name)) is None:
            ids = array("I", self._encoder.encode(text, tagged))
            self._cache.put(name, ids, cost=len(ids))
        return ids


def _split_markers(tokenizer: Tokenizer, markers: Collection[str]) -> list[str]:
    """The markers before which the tokenizer always splits, whatever stands around them."""
    added = tokenizer.backend.get_added_tokens_decoder().values()
    joined = "\0".join(token.content for token in added)
    tails = {token.content[n:] for token in added for n in range(1, len(token.content))}
    return [
        marker
        for token in added
        if (marker := token.content) in markers
        and not (token.normalized or token.lstrip or token.single_word)
        and re.match(r"[^\w\s]", marker)  # The token before may strip space, or be a single word.
        # No other token overlaps its start.
        and joined.count(marker) == 1
        and not any(marker[:n] in tails for n in range(1, len(marker)))
    ]
