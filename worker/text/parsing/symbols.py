"""Tells a special token from text that spells it.

Each special token in a dialect's markers is given a lone surrogate as its symbol. Decoded text
never holds one, so the parser needs nothing but strings.
"""

from __future__ import annotations

import re
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any

from tailrace.worker.text.dialects import Dialect
from tailrace.worker.text.tokenizer import Tokenizer

_FIRST = 0xD800


class MarkerSymbols:
    def __init__(self, dialect: Dialect, tokenizer: Tokenizer) -> None:
        # The tokens that end a turn or wrap a result are no business of the parser's.
        read = "\0".join(replace(dialect, result=("", ""), stops=(), other_markers=()).markers)
        tokens = {id: tokenizer.added_tokens[id] for id in sorted(tokenizer.special_ids)}
        ids = [id for id, token in tokens.items() if len(token) > 2 and token in read]
        self.by_id = {id: chr(_FIRST + index) for index, id in enumerate(ids)}
        self.spellings = {ord(symbol): tokens[id] for id, symbol in self.by_id.items()}
        self._by_token = {tokens[id]: symbol for id, symbol in self.by_id.items()}
        longest_first = sorted(self._by_token, key=len, reverse=True)
        self._token = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.dialect: Dialect = self._respell(dialect)

    def _respell(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._token.sub(lambda match: self._by_token[match[0]], value)
        if is_dataclass(value) and not isinstance(value, type):
            parts = {x.name: self._respell(getattr(value, x.name)) for x in fields(value)}
            return replace(value, **parts)
        return value


symbols_of = lru_cache(maxsize=64)(MarkerSymbols)
