"""A Redis database as JSON that a person can read, and that loads on any later date."""

import base64
import re
import time

_TIMESTAMP = re.compile(r"\b(\d{10})((?:\d{3}){0,2})\b")  # In seconds, ms or µs.
_YEAR = 366 * 86_400


def moved_to_now(text, recorded_at):
    """Move every timestamp in `text` by the time that has passed since it was recorded.

    Leases need no such care: they run on a clock that stands still while no process is up.
    """
    passed = int(time.time()) - recorded_at

    def moved(found):
        is_timestamp = abs(int(found[1]) - recorded_at) < _YEAR
        return f"{int(found[1]) + passed}{found[2]}" if is_timestamp else found[0]

    return _TIMESTAMP.sub(moved, text)


def dump(client):
    """Each key's type, its value, and the milliseconds that it has left."""
    keys = {}
    for key in sorted(client.keys()):
        kind, lifetime = client.type(key).decode(), client.pttl(key)
        if kind != "none":  # It has just expired.
            stored = {kind: _read(client, key, kind)} | ({"ttl": lifetime} if lifetime > 0 else {})
            keys[key.decode()] = stored
    return keys


def restore(client, keys):
    for key, stored in keys.items():
        match stored:
            case {"string": value}:
                client.set(key, _bytes(value))
            case {"hash": fields}:
                client.hset(key, mapping=_byte_fields(fields))
            case {"set": members}:
                client.sadd(key, *map(_bytes, members))
            case {"zset": scores}:
                client.zadd(key, {_bytes(member): score for member, score in scores.items()})
            case {"stream": stream}:
                _restore_stream(client, key, **stream)
        if "ttl" in stored:
            client.pexpire(key, stored["ttl"])


def _read(client, key, kind):
    match kind:
        case "string":
            return _text(client.get(key))
        case "hash":
            return _text_fields(client.hgetall(key))
        case "set":
            return sorted(map(_text, client.smembers(key)))
        case "zset":
            return {_text(x): int(score) for x, score in client.zrange(key, 0, -1, withscores=True)}
        case "stream":
            return {
                "entries": {id.decode(): _text_fields(fields) for id, fields in client.xrange(key)},
                "groups": [_read_group(client, key, group) for group in client.xinfo_groups(key)],
            }
    raise NotImplementedError(f"{key} is a {kind}")


def _read_group(client, key, group):
    pending = client.xpending_range(key, group["name"], "-", "+", 1000)
    return {
        "name": group["name"].decode(),
        "delivered": group["last-delivered-id"].decode(),
        "pending": {each["message_id"].decode(): each["consumer"].decode() for each in pending},
    }


def _restore_stream(client, key, entries, groups):
    for id, fields in entries.items():
        client.xadd(key, _byte_fields(fields), id)
    for group in groups:
        client.xgroup_create(key, group["name"], group["delivered"], mkstream=True)
        for id, consumer in group["pending"].items():
            client.xclaim(key, group["name"], consumer, 0, [id], force=True, justid=True)


def _text(data):
    text = data.decode(errors="replace")
    is_text = "\ufffd" not in text and text.replace("\n", "").isprintable()
    return text if is_text else f"base64:{base64.b64encode(data).decode()}"


def _bytes(text):
    return base64.b64decode(text[7:]) if text.startswith("base64:") else text.encode()


def _text_fields(fields):
    return {_text(name): _text(value) for name, value in fields.items()}


def _byte_fields(fields):
    return {_bytes(name): _bytes(value) for name, value in fields.items()}
