"""Finds a model's chat templates."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tailrace.worker.text.templates.tools import own_template
from tailrace.worker.utils.files import malformed, read_settings, read_text

# Models that publish their format, but no template, by the `model_type` in config.json.
_OURS = ("deepseek_v4",)


class TemplateSources(NamedTuple):
    path: Path
    default: str | None
    tool_use: str | None = None  # Takes the default's place in a chat with tools.


def find_sources(folder: Path) -> TemplateSources:
    if (path := folder / "chat_template.jinja").exists():
        extra = folder / "additional_chat_templates" / "tool_use.jinja"
        return TemplateSources(path, read_text(path), read_text(extra) if extra.exists() else None)
    for path in (folder / "chat_template.json", folder / "tokenizer_config.json"):
        match read_settings(path).get("chat_template"):
            case None | "" | []:
                continue
            case str(source):
                return TemplateSources(path, source)
            case dict(named):
                pass
            case list(entries):
                named = {str(x.get("name")): x.get("template") for x in entries if type(x) is dict}
            case _:
                raise malformed(path, "`chat_template` is neither text nor a list of templates")
        texts = {name: text for name, text in named.items() if isinstance(text, str)}
        return TemplateSources(
            path, texts.get("default", texts.get("tool_use")), texts.get("tool_use")
        )
    kind = read_settings(folder / "config.json").get("model_type")
    return TemplateSources(folder, own_template(kind) if kind in _OURS else None)
