"""Reading the form of `POST /v1/files`, with the file going to Redis as it comes."""

from __future__ import annotations

import asyncio
import email.message
import re
from collections.abc import AsyncIterator

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from tailrace.gateway.batches.files import CHUNK, Upload
from tailrace.gateway.bodies import Json, invalid, missing
from tailrace.gateway.limits import MAX_NAME_LENGTH
from tailrace.protocol.errors import RequestError

LONGEST_LIFETIME = 30 * 86_400

PURPOSES = ("batch", "assistants", "evals", "fine-tune", "user_data", "vision")
_MOST_FIELDS, _LONGEST_FIELD = 16, 1024
_FORM = 2**16  # Bytes that a form may take besides its file.
_SECONDS, _ANCHOR = "expires_after[seconds]", "expires_after[anchor]"


async def receive(request: web.Request, upload: Upload, lifetime: int, patience: float) -> Json:
    if request.content_type != "multipart/form-data":
        raise RequestError("Send the file as multipart/form-data, with 'file' and 'purpose'")
    try:
        await upload.expect(max(0, (request.content_length or 0) - _FORM))
        fields = await _read_form(request, upload, patience)
        for required in ("file", "purpose"):
            if required not in fields:
                raise missing(required)
        lifetime = int(fields.get(_SECONDS, lifetime))
        return await upload.complete(fields["file"], fields["purpose"], lifetime)
    except BaseException:
        await asyncio.shield(upload.abandon())
        raise


async def _read_form(request: web.Request, upload: Upload, patience: float) -> dict[str, str]:
    """The fields may come in any order. That of the file holds its name."""
    fields: dict[str, str] = {}
    try:
        reader = await request.multipart()
        while part := await asyncio.wait_for(reader.next(), patience):
            if not isinstance(part, BodyPartReader) or len(fields) == _MOST_FIELDS:
                raise RequestError("The form has nested parts, or too many")
            name, filename = _names(part)
            if name in fields:
                raise RequestError("The form has two fields of one name")
            if name == "file":
                fields[name] = filename
                async for data in _chunks(part, patience):
                    await upload.write(data)
            else:
                fields[name] = _checked(name, await _text(part, patience))
    except TimeoutError:
        message = f"No more of the upload came for {patience:g} s"
        raise RequestError(message, code="upload_stalled", status=408) from None
    except (ValueError, KeyError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
        raise RequestError("The request body is not a whole multipart form") from None
    return fields


async def _chunks(part: BodyPartReader, patience: float) -> AsyncIterator[bytes]:
    while not part.at_eof():
        async with asyncio.timeout(patience):
            data = await part.read_chunk(CHUNK)
        yield data


async def _text(part: BodyPartReader, patience: float) -> str:
    text = b""
    async for data in _chunks(part, patience):
        if len(text := text + data) > _LONGEST_FIELD:
            raise RequestError(f"Only the form's 'file' may have more than {_LONGEST_FIELD} bytes")
    return text.decode(errors="replace")


def _names(part: BodyPartReader) -> tuple[str, str]:
    """Of the field and of its file. aiohttp's own parser gives up on a name with two semicolons."""
    header, message = "Content-Disposition", email.message.Message()
    message[header] = part.headers.get(header, "").encode(errors="replace").decode()
    if len(filename := message.get_filename() or "upload") > MAX_NAME_LENGTH:
        raise invalid("file", f"its name may have {MAX_NAME_LENGTH} characters at most")
    return str(message.get_param("name", "", header)), filename.encode(errors="replace").decode()


def _checked(name: str, value: str) -> str:
    if name == "purpose" and value not in PURPOSES:
        raise invalid(name, f"expected one of {', '.join(PURPOSES)}")
    if name == _ANCHOR and value != "created_at":
        raise invalid("expires_after.anchor", "expected created_at")
    is_seconds = re.fullmatch(r"[0-9]{1,7}", value) and 1 <= int(value) <= LONGEST_LIFETIME
    if name == _SECONDS and not is_seconds:
        raise invalid("expires_after.seconds", f"expected an integer from 1 to {LONGEST_LIFETIME}")
    return value
