"""An image, as each API takes it."""

import base64


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def _link(image):
    return data_url(image) if isinstance(image, bytes) else image


def chat_part(image):
    """From a file's bytes, or from a URL."""
    return {"type": "image_url", "image_url": {"url": _link(image)}}


def responses_part(image):
    return {"type": "input_image", "image_url": _link(image), "detail": "auto"}


def anthropic_part(image):
    if isinstance(image, str):
        return {"type": "image", "source": {"type": "url", "url": image}}
    data = base64.b64encode(image).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def text_part(text, kind="text"):
    return {"type": kind, "text": text}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]
