"""How a vocabulary spells bytes, read from the decoder in tokenizer.json.

The library decodes only to text, which loses the bytes of a token that is part of a character.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary writes visible Latin-1 bytes as they are, and the others from U+0100 on.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = {0x100 + index: byte for index, byte in enumerate(_INVISIBLE)}


@dataclass
class PieceDecoder:
    byte_level: bool = False
    byte_fallback: bool = False
    drops_leading_space: bool = False
    replacements: list[tuple[str, str]] = field(default_factory=list)

    def learn(self, decoder: dict[str, Any]) -> None:
        """Raises ValueError for a decoder that does not work one token at a time."""
        match decoder:
            case {"type": "Sequence", "decoders": steps}:
                for step in steps:
                    self.learn(step)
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
        for old, new in self.replacements:
            token = token.replace(old, new)
        return token.encode()
