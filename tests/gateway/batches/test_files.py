import asyncio
import random

import openai
import pytest

from tailrace.gateway.batches import store
from tailrace.gateway.batches import store as files
from tests.gateway.batches.support import line, start_batch
from tests.gateway.support import until

FILE_PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
PURPOSE_PART = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
FORM = {"Content-Type": "multipart/form-data; boundary=b"}


def upload(sdk, content=b"{}", name="in.jsonl", purpose="batch", **options):
    return sdk.files.create(file=(name, content), purpose=purpose, **options)


async def begin_upload(gateway, length, sent):
    """Sends the start of a form, and no more."""
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    head = f"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Type: {FORM['Content-Type']}\r\n"
    writer.write(f"{head}Content-Length: {length}\r\n\r\n".encode() + FILE_PART + b"x" * sent)
    return reader, writer


def stored(producer):
    return int(producer.redis.hget(f"{producer.prefix}batching", "stored") or 0)


@pytest.mark.parametrize("size", [0, files.CHUNK, 1_000_000])
async def test_a_file_past_the_body_limit_comes_back_from_any_gateway(
    start_gateway, producer, size
):
    first, second = await start_gateway(max_body_size=1000), await start_gateway()
    content = random.Random(0).randbytes(size)
    file = await upload(first.sdk, content)
    openai.types.FileObject.model_validate(file.to_dict())
    assert (file.bytes, file.expires_at - file.created_at) == (size, 30 * 86_400)
    assert await second.sdk.files.wait_for_processing(file.id) == file
    assert (await second.sdk.files.content(file.id)).content == content

    assert (await second.sdk.files.delete(file.id)).deleted
    with pytest.raises(openai.NotFoundError):
        await first.sdk.files.delete(file.id)
    assert (producer.kinds_of_key(), stored(producer)) == (set(), 0)


@pytest.mark.filterwarnings("ignore::aiohttp.BadContentDispositionHeader")
async def test_names_and_ids_stay_text(start_gateway):
    gateway = await start_gateway()
    for name in ("../../etc/ü ß.jsonl", "/a;b;c=d\\e.jsonl", "<b>{x}:*"):
        file = await upload(gateway.sdk, name=name)
        assert file.filename == name
        assert (
            "Content-Disposition" not in (await gateway.sdk.files.content(file.id)).response.headers
        )
    for path in ("files/*", f"files/{file.id}%0A", "files/%FF/content", "batches/inbox-1-0"):
        assert (await gateway.http.get(f"/v1/{path}")).status == 404


async def test_files_are_paged_and_each_key_sees_only_its_own(start_gateway):
    gateway = await start_gateway(api_keys=("mine", "theirs"))
    mine, theirs = (gateway.sdk.with_options(api_key=key) for key in ("mine", "theirs"))
    ids = [(await upload(mine, purpose=kind)).id for kind in ("batch", "user_data") * 3]
    assert [file.id async for file in mine.files.list(limit=4)] == ids[::-1]
    assert [f.id async for f in mine.files.list(limit=2, order="asc", purpose="batch")] == ids[::2]
    assert not (await theirs.files.list()).data
    for attempt in (theirs.files.retrieve, theirs.files.content, theirs.files.delete):
        with pytest.raises(openai.NotFoundError):
            await attempt(ids[0])
    for query in ({"limit": 0}, {"after": "x"}, {"order": "up"}):
        with pytest.raises(openai.BadRequestError):
            await mine.files.list(**query)

    async for file in mine.files.list(limit=2):
        await mine.files.delete(file.id)
    assert not (await mine.files.list()).data


async def test_a_file_expires_when_it_asks_to(start_gateway, producer):
    gateway = await start_gateway()
    file = await upload(gateway.sdk, expires_after={"anchor": "created_at", "seconds": 1})
    assert file.expires_at == file.created_at + 1
    await until(lambda: not producer.kinds_of_key())
    with pytest.raises(openai.NotFoundError):
        await gateway.sdk.files.content(file.id)


async def test_the_quota_counts_files_and_running_batches(start_gateway):
    sdk = (await start_gateway(file_quota=100_000)).sdk
    first = await upload(sdk, b"x" * 60_000)
    with pytest.raises(openai.APIStatusError, match="delete some files") as refusal:
        await upload(sdk, b"x" * 60_000)
    assert refusal.value.status_code == 413
    await sdk.files.delete(first.id)
    with pytest.raises(openai.APIStatusError, match="delete some files"):
        await start_batch(sdk, [line("a", user="x" * 60_000)])
    assert len((await sdk.files.list()).data) == 1


@pytest.mark.parametrize("limit", ["max_file_size", "file_quota"])
async def test_a_file_past_a_limit_is_refused_before_it_is_sent(start_gateway, producer, limit):
    gateway = await start_gateway(**{limit: 100_000})
    reader, writer = await begin_upload(gateway, 1_000_000, 10)
    assert b" 413 " in await reader.readline()
    writer.close()

    async def of_unknown_length():
        yield PURPOSE_PART + FILE_PART + b"x" * 150_000 + b"\r\n--b--\r\n"

    reply = await gateway.http.post("/v1/files", data=of_unknown_length(), headers=FORM)
    assert reply.status == 413
    assert (producer.kinds_of_key(), stored(producer)) == (set(), 0)


@pytest.mark.parametrize("cause", ["client leaves", "client stalls", "gateway dies"])
async def test_an_abandoned_upload_is_cleaned_up(start_gateway, producer, monkeypatch, cause):
    if cause == "gateway dies":  # To Redis, that is an upload that stops growing.
        monkeypatch.setattr(store, "UPLOAD_TIMEOUT", 0.5)
    gateway = await start_gateway(send_timeout=0.5 if cause == "client stalls" else 60)
    reader, writer = await begin_upload(gateway, 1_000_000, 500_000)
    await until(lambda: stored(producer) > files.CHUNK)
    assert not (await gateway.sdk.files.list()).data
    if cause == "client leaves":
        writer.close()
    await until(lambda: not producer.kinds_of_key())
    assert stored(producer) == 0
    if cause == "client stalls":
        assert b" 408 " in await reader.readline()
    writer.close()


async def test_a_bad_form_gets_a_400_and_leaves_nothing(start_gateway, producer):
    gateway = await start_gateway()
    file, end = FILE_PART + b"{}\r\n", b"--b--\r\n"
    assert (await gateway.http.post("/v1/files", data=file + PURPOSE_PART + end, headers=FORM)).ok
    before = stored(producer)
    for data, headers in [
        (b"{}", {"Content-Type": "application/json"}),
        (b"{}", {"Content-Type": "multipart/form-data"}),
        (b"not a form", FORM),
        (file + end, FORM),
        (PURPOSE_PART + end, FORM),
        (PURPOSE_PART + file, FORM),
        (PURPOSE_PART + file + file + end, FORM),
        (PURPOSE_PART.replace(b"batch", b"batch_output") + file + end, FORM),
        (PURPOSE_PART.replace(b"batch", b"x" * 2000) + file + end, FORM),
    ]:
        assert (await gateway.http.post("/v1/files", data=data, headers=headers)).status == 400
    assert stored(producer) == before


async def test_a_file_of_a_newer_format_is_refused(start_gateway, producer):
    gateway = await start_gateway()
    file = await upload(gateway.sdk)
    producer.redis.hset(f"{producer.prefix}file:{file.id}", "format", 2)
    with pytest.raises(openai.InternalServerError, match="upgrade"):
        await gateway.sdk.files.content(file.id)
