import asyncio
import json

from tailrace.protocol.queue.cell import Keys
from tests.gateway.support import BODIES, CHAT, CHAT_PATH, until

ENDED = ("completed", "failed", "expired", "cancelled")


def line(custom_id, url=CHAT_PATH, **fields):
    body = BODIES.get(url, CHAT) | fields
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body}
    return json.dumps(request, ensure_ascii=False).encode()


def numbered(count, prefix="", **fields):
    return [line(f"{prefix}{number}", **fields) for number in range(count)]


def saying(custom_id, text):
    return line(custom_id, messages=[{"role": "user", "content": text}])


def outcome(result):
    """The status of a line that ran, or the code of one that did not."""
    assert (result["response"] is None) != (result["error"] is None)
    return result["error"]["code"] if result["error"] else result["response"]["status_code"]


def outcomes(results):
    by_id = {result["custom_id"]: outcome(result) for result in results}
    assert len(by_id) == len(results)
    return by_id


def timeless(reply):
    """Without what differs between two replies to one request."""
    if isinstance(reply, list):
        return [timeless(item) for item in reply]
    if isinstance(reply, dict):
        varying = ("id", "created", "created_at", "completed_at", "store")
        return {name: timeless(value) for name, value in reply.items() if name not in varying}
    return reply


class InboxProducer:
    """Uses the public contract, and none of our client."""

    def __init__(self, redis, cell):
        self.redis = redis
        self.prefix = Keys(cell).prefix

    def add(self, fields):
        self.redis.xadd(f"{self.prefix}inbox", fields)

    def send(self, lines, name="b"):
        with self.redis.pipeline(transaction=False) as pipeline:
            for data in lines:
                pipeline.xadd(f"{self.prefix}inbox", {"batch": name, "line": data})
            pipeline.execute()

    def key(self, name="b"):
        return self.prefix.encode() + b"results:" + (name.encode() if type(name) is str else name)

    def count(self, name="b"):
        return self.redis.xlen(self.key(name))

    def backlog(self, name="b"):
        return int(self.redis.hget(f"{self.prefix}backlog", name) or 0)

    def read(self, name="b"):
        entries = [fields for _, fields in self.redis.xrange(self.key(name))]
        assert all(list(fields) == [b"line"] for fields in entries)
        return [json.loads(fields[b"line"]) for fields in entries]

    async def results(self, count, name="b"):
        await until(lambda: self.count(name) >= count and not self.backlog(name))
        assert self.count(name) == count
        return self.read(name)

    def kinds_of_key(self):
        """Of those that hold lines, jobs or files."""
        keys = self.redis.keys(f"{self.prefix}*")
        kinds = {key.removeprefix(self.prefix.encode()).split(b":")[0].decode() for key in keys}
        bookkeeping = {
            "batching",
            "bytes",
            "clock",
            "gateway",
            "gateways",
            "inbox",
            "models",
            "roster",
            "permits",
            "pools",
            "pool",
            "totals",
            "usage",
            "vision",
            "storage",
            "prefix",
        }
        return kinds - bookkeeping - {"pump", "queue", "tasks", "worker", "workers"}


async def start_batch(sdk, content, endpoint=CHAT_PATH, **options):
    content = content if isinstance(content, bytes) else b"\n".join(content)
    file = await sdk.files.create(file=("in.jsonl", content), purpose="batch")
    options = {"completion_window": "24h"} | options
    return await sdk.batches.create(input_file_id=file.id, endpoint=endpoint, **options)


async def reaching(sdk, batch, condition=lambda batch: batch.status in ENDED):
    async with asyncio.timeout(60):
        while not condition(batch := await sdk.batches.retrieve(batch.id)):
            await asyncio.sleep(0.03)
    return batch


async def read_file(sdk, file_id):
    if file_id is None:
        return []
    return [json.loads(text) for text in (await sdk.files.content(file_id)).text.splitlines()]


async def finish(sdk, batch):
    """Returns the batch, its output and its errors."""
    batch = await reaching(sdk, batch)
    return batch, *[await read_file(sdk, id) for id in (batch.output_file_id, batch.error_file_id)]
