"""A picture, as each API takes it."""

import base64


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def _link(picture):
    return data_url(picture) if isinstance(picture, bytes) else picture


def chat_part(picture):
    """From a file's bytes, or from a URL."""
    return {"type": "image_url", "image_url": {"url": _link(picture)}}


def responses_part(picture):
    return {"type": "input_image", "image_url": _link(picture), "detail": "auto"}


def anthropic_part(picture):
    if isinstance(picture, str):
        return {"type": "image", "source": {"type": "url", "url": picture}}
    data = base64.b64encode(picture).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def text_part(text, kind="text"):
    return {"type": kind, "text": text}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]
