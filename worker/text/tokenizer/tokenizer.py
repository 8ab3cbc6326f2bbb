"""A model's tokenizer, and the decoding of its tokens one by one."""

from __future__ import annotations

import codecs
import hashlib
import json
import os
import re
from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import structlog
import tokenizers

from tailrace.protocol.errors import SetupError
from tailrace.worker.text.tokenizer.conversion import convert_vocabulary
from tailrace.worker.utils.budget import checkpoint
from tailrace.worker.utils.files import malformed, read_settings

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes visible Latin-1 bytes as they are, and the others from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}

_CHUNK = 2**14  # Characters. Tokenizing takes some hundred bytes of memory for each.
_CUT_TOKENS = 16  # What a cut may add to a text's tokens, as may one part in `_MARGIN` of them all.
_MARGIN = 8

_LEAD = "\N{SNOWMAN}"  # No vocabulary joins it to the character after it.
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
log = structlog.get_logger()


def well_formed(text: str) -> str:
    """Replaces lone surrogates, which have no UTF-8 form, and keeps every offset."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def any_of(strings: Iterable[str]) -> str:
    """A pattern that matches the longest of the strings, and never matches if there are none."""
    return "|".join(map(re.escape, sorted(filter(None, strings), key=len, reverse=True))) or "(?!)"


@dataclass
class PieceDecoder:
    """Turns a token of the vocabulary into its bytes, by the decoder in tokenizer.json.

    The library decodes only to text, which loses the bytes of a token that is part of a character.
    """

    byte_level: bool = False
    byte_fallback: bool = False
    drops_leading_space: bool = False
    continuation: str | None = None  # WordPiece's prefix. A token without it begins a word.
    replacements: list[tuple[str, str]] = field(default_factory=list)

    def add_step(self, decoder: dict[str, Any]) -> None:
        """Raises ValueError for a decoder that does not work one token at a time."""
        match decoder:
            case {"type": "Sequence", "decoders": steps}:
                for step in steps:
                    self.add_step(step)
            case {"type": "ByteLevel"}:
                self.byte_level = True
            case {"type": "ByteFallback"}:
                self.byte_fallback = True
            case {"type": "Metaspace", "replacement": space, "prepend_scheme": scheme}:
                self.replacements.append((space, " "))
                self.drops_leading_space |= scheme != "never"
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                self.replacements.append((old, new))
            case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                self.drops_leading_space |= count == 1
            case {"type": "WordPiece", "prefix": prefix}:
                self.continuation, self.drops_leading_space = prefix, True
            case {"type": "Fuse"}:
                pass
            case _:
                raise ValueError(f"its {decoder['type']} decoder is not supported")

    def to_bytes(self, token: str, *, added: bool = False) -> bytes:
        if self.byte_level and not added:
            try:
                return token.translate(_TO_LATIN_1).encode("latin-1")
            except UnicodeEncodeError:
                return token.encode()
        if self.byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if self.continuation is not None:
            token = f" {token}".removeprefix(f" {self.continuation}")
        for old, new in self.replacements:
            token = token.replace(old, new)
        return token.encode()


class Tokenizer:
    """Encodes text and decodes token ids. Its answers never change, so threads may share it."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        decoder: PieceDecoder,
        named_tokens: dict[str, str],
        fingerprint: str,
        *,
        adds_bos: bool = False,
    ) -> None:
        """`adds_bos` is for a model that wants `bos_token` first, though `backend` adds none."""
        self.backend = backend
        self.named_tokens = named_tokens  # `bos_token` and the like.
        self.fingerprint = fingerprint
        self.drops_leading_space = decoder.drops_leading_space
        self.words = _WordTable(self)
        self._decoder = decoder

        added = backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {id: token.content for id, token in added.items()}
        self.special_ids = frozenset[int](id for id, token in added.items() if token.special)
        # Text in a grammar never matches these; only `<[id]>` does. The rule is llguidance's own.
        self.marker_ids = self.special_ids | {
            id for id, text in self.added_tokens.items() if text[:1] == "<" and text[-1:] == ">"
        }
        self._swallowed = _swallowed_space(added.values())
        eos = named_tokens.get("eos_token")
        self.eos_id: int | None = backend.token_to_id(eos) if eos else None
        bos = named_tokens.get("bos_token")
        self._bos_id: int | None = backend.token_to_id(bos) if bos and adds_bos else None

        vocabulary = backend.get_vocab(with_added_tokens=False)
        self.size: int = max([*vocabulary.values(), *added], default=-1) + 1

    @classmethod
    def load(cls, folder: Path) -> Tokenizer:
        config = read_settings(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in config:  # Its presence makes the older file obsolete.
            config |= read_settings(folder / "special_tokens_map.json")
        if not (path := folder / "tokenizer.json").is_file():
            path, backend, config = convert_vocabulary(folder, config)
            return cls.build(backend, config, backend.to_str().encode(), path)
        try:
            source = path.read_bytes()
            backend = tokenizers.Tokenizer.from_buffer(source.removeprefix(codecs.BOM_UTF8))
        except Exception as error:  # The library raises nothing more specific.
            raise malformed(path, error) from error
        return cls.build(backend, config, source, path)

    @classmethod
    def build(
        cls, backend: tokenizers.Tokenizer, config: dict[str, Any], source: bytes, origin: Path
    ) -> Tokenizer:
        """`config` is as in tokenizer_config.json, and `source` is what `backend` was made from."""
        # Texts come one at a time, so the library's thread pool would only crowd the engine's.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
        backend.no_truncation()
        backend.no_padding()

        decoder = PieceDecoder()
        try:
            if backend.decoder is not None:
                decoder.add_step(json.loads(backend.decoder.__getstate__()))
        except ValueError as error:
            raise SetupError(
                f"Cannot use {origin}: {error}; use a byte-level, SentencePiece or WordPiece "
                "tokenizer"
            ) from error

        try:
            named_tokens = _add_configured_tokens(backend, config)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            path = origin.with_name("tokenizer_config.json")
            raise malformed(path, f"bad token: {error}") from error

        digest = hashlib.sha256(source)
        added = sorted(backend.get_added_tokens_decoder().items())
        tokens = [(id, token.content, token.special) for id, token in added]
        digest.update(json.dumps([named_tokens, tokens], sort_keys=True).encode())
        is_framed = backend.num_special_tokens_to_add(is_pair=False) > 0
        # DeepSeek asks for it only here, where transformers 4 looked and 5 does not.
        adds_bos = bool(config.get("add_bos_token")) and not is_framed
        return cls(backend, decoder, named_tokens, digest.hexdigest(), adds_bos=adds_bos)

    def __contains__(self, id: int) -> bool:
        return 0 <= id < self.size and self.backend.id_to_token(id) is not None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Special tokens in `text` count as such."""
        # Only the batch methods release the GIL.
        (encoding,) = self.backend.encode_batch_fast(
            [well_formed(text)], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        if add_special_tokens and self._bos_id is not None and ids[:1] != [self._bos_id]:
            return [self._bos_id, *ids]
        return ids

    def within_text(self, text: str, encode: Callable[[str], list[int]] | None = None) -> list[int]:
        """Tokens for text that follows other text, so without SentencePiece's leading space."""
        encode = encode or partial(self.encode, add_special_tokens=False)
        if not self.drops_leading_space:
            return encode(text)
        return encode(_LEAD + text)[len(encode(_LEAD)) :]

    @cached_property
    def opening(self) -> tuple[int, ...]:
        """The special tokens that `add_special_tokens` puts before a text."""
        framed, bare = (self.encode("a", add_special_tokens=adds) for adds in (True, False))
        return tuple(framed[: framed.index(bare[0])])

    def estimate_past(self, text: str, limit: int) -> int | None:
        """About how many tokens the text has, if those are clearly more than `limit`.

        It reads a chunk at a time and only as far as it must, however long the text is.
        """
        if self._swallowed:  # A cut would part it from its token, and it would count.
            text = self._swallowed.sub(r"\1", text)
        counted = least = 0
        for start in range(0, len(text), _CHUNK):
            checkpoint()
            count = len(self.encode(text[start : start + _CHUNK], add_special_tokens=False))
            counted += count
            least += max(0, count - _CUT_TOKENS)
            if least > limit + limit // _MARGIN:
                return counted * len(text) // min(start + _CHUNK, len(text))
        return None

    def decode(self, ids: Iterable[int]) -> str:
        text = b"".join(map(self.piece, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.drops_leading_space else text

    def specials_in(self, texts: Iterable[str]) -> tuple[int, ...]:
        """The special tokens that any of the texts spells."""
        whole = "\0".join(texts)
        return tuple(sorted(id for id in self.special_ids if self.added_tokens[id] in whole))

    def piece(self, id: int) -> bytes:
        """The token's exact bytes, or none for an id that the vocabulary lacks."""
        if (token := self.added_tokens.get(id)) is not None:
            if id in self.special_ids:
                return token.encode()
            return self._decoder.to_bytes(token, added=True)
        token = self.backend.id_to_token(id) if 0 <= id < self.size else None
        return b"" if token is None else self._decoder.to_bytes(token)


def _swallowed_space(added: Collection[tokenizers.AddedToken]) -> re.Pattern[str] | None:
    """Long white space that a token beside it strips. Group 1 is such a token before it."""
    space = rf"\s{{{_CUT_TOKENS},}}+"
    pattern = f"({any_of(token.content for token in added if token.rstrip)}){space}"
    if following := [token.content for token in added if token.lstrip]:
        pattern += rf"|(?<!\s){space}(?={any_of(following)})"
    return re.compile(pattern) if any(token.lstrip or token.rstrip for token in added) else None


class _WordTable(dict[int, str]):
    """The text of each token that is a word: not special, whole characters, and no line's end.

    Any other token has none. A token is decoded when it is first looked up.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, id: int) -> str:
        text = self._tokenizer.piece(id).decode(errors="replace")
        is_word = not (id in self._tokenizer.special_ids or "\ufffd" in text or text.endswith("\n"))
        return self.setdefault(id, text if is_word else "")


def _add_configured_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> dict[str, str]:
    """Adds what the configuration has and tokenizer.json lacks. Returns the named tokens."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda x: int(x[0]))
    backend.add_tokens(
        [
            tokenizers.AddedToken(
                entry["content"], **{flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
            )
            for _, entry in listed
            if entry["content"] not in known
        ]
    )

    entries = {name: entry for name, entry in config.items() if name.endswith("_token")}
    unnamed: list[str | dict[str, str]] = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(extra := config.get(key) or [], dict):
            entries |= extra
        else:
            unnamed += extra
    named = {name: _content(x) for name, x in entries.items() if isinstance(x, str | dict)}

    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    for content in [*named.values(), *map(_content, unnamed)]:
        token = added.get(content, tokenizers.AddedToken(content, normalized=False))
        # A token outside the vocabulary would get an id that the model has never seen.
        if not token.special and backend.token_to_id(content) is not None:
            backend.add_special_tokens([token])
    return named


def _content(entry: str | dict[str, str]) -> str:
    return entry if isinstance(entry, str) else entry["content"]


class TextSpan(NamedTuple):
    """A part of a model's output, with the offset of its first character in the whole."""

    start: int
    text: str
    hidden: bool = False  # It is left out of the output, as a special token is.


class Detokenizer:
    """Decodes generated tokens into whole characters, with U+FFFD for bytes that cannot be one.

    SentencePiece puts a space before the first word of a text. `starts_text` drops it, as a chat
    answer needs; a completion continues its prompt, and keeps it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        starts_text: bool,
        skip_special_tokens: bool,
        alignment: ByteAlignment | None = None,
    ) -> None:
        self.length = 0  # Characters so far.
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._drop_space = starts_text and tokenizer.drops_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._alignment = alignment

    @property
    def is_at_rest(self) -> bool:
        """Whether a word would come out as it is, and nothing but `length` would change."""
        return not (self._alignment or self._drop_space or self._decoder.getstate()[0])

    def push(self, id: int) -> str:
        piece = self._tokenizer.piece(id)
        if id in self._skipped:
            return self._decode(b"", dropped=len(piece))
        if not piece:
            # Output heads are often padded past the vocabulary, so a model can draw such an id.
            log.warning("token is not in the tokenizer's vocabulary", token_id=id)
            return ""
        dropped = self._drop_space and piece.startswith(b" ")
        self._drop_space = False
        return self._decode(piece[dropped:], dropped=dropped)

    def spell(self, id: int) -> TextSpan:
        """The text of a special token, even if those are skipped. Call `flush` first."""
        return TextSpan(self.length, self._decode(self._tokenizer.piece(id)))

    def flush(self) -> str:
        """Ends the text. An unfinished character becomes U+FFFD."""
        return self._decode(b"", final=True)

    def _decode(self, data: bytes, *, dropped: int = 0, final: bool = False) -> str:
        text = self._decoder.decode(data, final)
        self.length += len(text)
        if self._alignment:
            self._alignment.add(dropped, data, text)
        return text


class ByteAlignment:
    """A map from each decoded character to its bytes in the tokens' pieces, laid end to end."""

    def __init__(self) -> None:
        self._size = 0
        self._pending = bytearray()  # Of an unfinished character.
        self._positions = array("L")  # Of each byte that went to the decoder.
        self._bounds = array("L", [0])  # Where each character begins in `_positions`.

    def add(self, dropped: int, data: bytes, text: str) -> None:
        """After `dropped` bytes that it never saw, the decoder took `data` and gave `text`."""
        self._size += dropped + len(data)
        self._positions.extend(range(self._size - len(data), self._size))
        self._pending += data
        for character in text:
            size = len(character.encode())
            try:
                self._pending[:size].decode()
            except UnicodeDecodeError as error:  # The character is a U+FFFD for these bytes.
                size = error.end
            del self._pending[:size]
            self._bounds.append(self._bounds[-1] + size)

    def source(self, spans: Iterable[TextSpan]) -> tuple[tuple[int, int], ...]:
        """The ranges of bytes that spell the spans."""
        ranges: list[tuple[int, int]] = []
        for span in spans:
            first, last = self._bounds[span.start], self._bounds[span.start + len(span.text)]
            for position in self._positions[first:last]:
                start = ranges.pop()[0] if ranges and ranges[-1][1] == position else position
                ranges.append((start, position + 1))
        return tuple(ranges)
