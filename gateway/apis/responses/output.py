"""The items of a response's `output`, and the events that build each one."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar

from tailrace.gateway.apis.common.blocks import ReplyBlock
from tailrace.gateway.apis.common.prompt import seal
from tailrace.gateway.apis.responses.items import item_id
from tailrace.gateway.apis.responses.tools import BUILTINS, CustomInputStream, ToolOrigin
from tailrace.gateway.http.bodies import Json


class OutputItem(ReplyBlock):
    TYPE: ClassVar[str]
    EVENT: ClassVar[str]  # As in `response.EVENT.delta`.
    FIELD: ClassVar[str]  # What holds the text in `response.EVENT.done`.
    EXTRA: ClassVar[Json] = {}  # In both of those.

    def __init__(self, job_id: str, index: int) -> None:
        self._id = item_id(self.TYPE, job_id, "o", index)
        self._index = index
        self._texts: list[str] = []
        self._status = "incomplete"

    @abstractmethod
    def _fields(self, text: str | None) -> Json:
        """What this kind of item holds. `None` is the text of one that has just opened."""

    def whole(self) -> Json:
        head = {"id": self._id, "type": self.TYPE, "status": self._status}
        return head | self._fields("".join(self._texts))

    def open(self) -> list[Json]:
        item = {"id": self._id, "type": self.TYPE, "status": "in_progress"} | self._fields(None)
        return [self._item_step("added", item)]

    def add(self, text: str) -> list[Json]:
        self._texts.append(text)
        return [self._step(f"{self.EVENT}.delta", {"delta": text} | self.EXTRA)] if text else []

    def close(self, complete: bool) -> list[Json]:
        self._status = "completed" if complete else "incomplete"
        return [*self._conclude("".join(self._texts)), self._item_step("done", self.whole())]

    def _conclude(self, text: str) -> list[Json]:
        return [self._step(f"{self.EVENT}.done", {self.FIELD: text} | self.EXTRA)]

    def _item_step(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": self._index, "item": item}

    def _step(self, name: str, fields: Json) -> Json:
        head = {"type": f"response.{name}", "item_id": self._id, "output_index": self._index}
        return head | fields


class _TextItem(OutputItem):
    """An item with one content part."""

    FIELD = "text"
    PART: ClassVar[Json] = {}

    def open(self) -> list[Json]:
        return [*super().open(), self._part_step("added", "")]

    def _conclude(self, text: str) -> list[Json]:
        return [*super()._conclude(text), self._part_step("done", text)]

    def _fields(self, text: str | None) -> Json:
        return {"content": [] if text is None else [self._part(text)]}

    def _part(self, text: str) -> Json:
        return {"type": self.EVENT, "text": text} | self.PART

    def _part_step(self, stage: str, text: str) -> Json:
        return self._step(f"content_part.{stage}", {"content_index": 0, "part": self._part(text)})


class MessageItem(_TextItem):
    TYPE = "message"
    EVENT = "output_text"
    EXTRA: ClassVar[Json] = {"content_index": 0, "logprobs": []}
    PART: ClassVar[Json] = {"annotations": [], "logprobs": []}

    def _fields(self, text: str | None) -> Json:
        return {"role": "assistant"} | super()._fields(text)


class ReasoningItem(_TextItem):
    TYPE = "reasoning"
    EVENT = "reasoning_text"
    EXTRA: ClassVar[Json] = {"content_index": 0}

    def __init__(self, job_id: str, index: int, seals: bool) -> None:
        super().__init__(job_id, index)
        self._seals = seals

    def _fields(self, text: str | None) -> Json:
        sealed = {"encrypted_content": seal(text)} if text and self._seals else {}
        return {"summary": []} | sealed | super()._fields(text)


class CompactionItem(OutputItem):
    """The model's summary, which is sealed and so has no deltas."""

    TYPE = "compaction"

    def add(self, text: str) -> list[Json]:
        self._texts.append(text)
        return []

    def _conclude(self, text: str) -> list[Json]:
        return []

    def _fields(self, text: str | None) -> Json:
        return {"encrypted_content": seal(text or "")}


class FunctionCall(OutputItem):
    TYPE = "function_call"
    EVENT = "function_call_arguments"
    FIELD = "arguments"

    def __init__(self, job_id: str, index: int, call_id: str, origin: ToolOrigin) -> None:
        super().__init__(job_id, index)
        self._call = {"call_id": call_id, "name": origin.name}
        if origin.namespace:
            self._call["namespace"] = origin.namespace

    def close(self, complete: bool) -> list[Json]:
        return self._last_delta(complete) + super().close(complete)

    def _last_delta(self, complete: bool) -> list[Json]:
        return self.add("{}") if complete and not self._texts else []

    def _fields(self, text: str | None) -> Json:
        return self._call | {self.FIELD: text or ""}


class CustomCall(FunctionCall):
    TYPE = "custom_tool_call"
    EVENT = "custom_tool_call_input"
    FIELD = "input"

    def __init__(self, job_id: str, index: int, call_id: str, origin: ToolOrigin) -> None:
        super().__init__(job_id, index, call_id, origin)
        self._unwrapper = CustomInputStream()

    def add(self, text: str) -> list[Json]:
        return super().add(self._unwrapper.push(text))

    def _last_delta(self, complete: bool) -> list[Json]:
        return super().add(self._unwrapper.close())


class BuiltinCall(FunctionCall):
    """A call to a built-in tool. Its arguments are an object, so nothing is sent until it ends.

    One that is cut off, or whose arguments do not fit, is delivered as written, as a function's.
    """

    def __init__(self, job_id: str, index: int, call_id: str, origin: ToolOrigin) -> None:
        super().__init__(job_id, index, call_id, origin)
        self._builtin = BUILTINS[origin.name]
        kind = f"{origin.name}_call"
        self._head = {"id": item_id(kind, job_id, "o", index), "type": kind, "call_id": call_id}
        self._item: Json | None = None

    def whole(self) -> Json:
        return self._item or super().whole()

    def open(self) -> list[Json]:
        return []

    def add(self, text: str) -> list[Json]:
        self._texts.append(text)
        return []

    def close(self, complete: bool) -> list[Json]:
        written = "".join(self._texts)
        if not complete or (fields := self._builtin.read(written)) is None:
            self._texts.clear()
            return [*super().open(), *super().add(written), *OutputItem.close(self, complete)]
        self._item = self._head | {"status": "completed"} | fields
        opening = self._item | {"status": "in_progress"}
        return [self._item_step("added", opening), self._item_step("done", self._item)]
