"""Text from elsewhere, made safe to print."""

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_REORDERING = [*range(0x202A, 0x202F), *range(0x2066, 0x206A)]  # Bidirectional overrides.
_SURROGATES = range(0xD800, 0xE000)
_ESCAPES: dict[int, str] = {
    code: ascii(chr(code))[1:-1] for code in (*_CONTROLS, *_REORDERING, *_SURROGATES)
} | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}


def escape_controls(text: str) -> str:
    """Escape each control character on its own, so that a stream may be cut anywhere."""
    return text.translate(_ESCAPES)
