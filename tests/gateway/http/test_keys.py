import asyncio
import hashlib
import json

import pytest
from structlog.testing import capture_logs

from tailrace.gateway.http import keys
from tailrace.gateway.http.access import check_settings
from tailrace.gateway.routes.roles import ROUTES
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tailrace.protocol.queue.cell import Keys
from tests.gateway.batches.support import ENDED, line, outcomes
from tests.gateway.support import BODIES, CHAT, CHAT_PATH, MODEL, RESPONSE, RESPONSES_PATH, until
from tests.gateway.worker import ScriptedWorker
from tests.support.processes import RedisServer


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(keys, "POLL_INTERVAL", 0.005)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.toml"


def entry(name, secret=None, form="key", **fields):
    secret = secret or name
    fields[form] = secret if form == "key" else hashlib.sha256(secret.encode()).hexdigest()
    return f"[{name}]\n" + "".join(f"{k} = {json.dumps(value)}\n" for k, value in fields.items())


def save(path, *entries):
    """As an editor does, by renaming a new file."""
    draft = path.with_suffix(".new")
    draft.write_text("".join(entries))
    draft.replace(path)
    return path


def call(gateway, secret, route, headers=None, **options):
    headers = {"x-api-key": secret} | (headers or {})
    return gateway.http.request(*route.split(), headers=headers, **options)


async def status(gateway, secret, route="GET /v1/models", **options):
    async with call(gateway, secret, route, **options) as response:
        await response.read()
        return response.status


async def becomes(expected, *request):
    async with asyncio.timeout(30):
        while await status(*request) != expected:
            await asyncio.sleep(0.005)


async def store(gateway, secret):
    """The route that reads what it has stored."""
    response = await call(gateway, secret, f"POST {RESPONSES_PATH}", json=RESPONSE)
    return f"GET {RESPONSES_PATH}/{(await response.json())['id']}"


async def test_edits_apply_however_the_file_is_replaced(start_gateway, path, tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        save(tmp_path / name / "keys.toml", entry(name))
    (tmp_path / "data").symlink_to("first")
    path.symlink_to("data/keys.toml")
    gateway = await start_gateway(key_file=path)
    assert await status(gateway, "first") == 200

    (tmp_path / "swap").symlink_to("second")  # As Kubernetes updates a Secret.
    (tmp_path / "swap").replace(tmp_path / "data")
    await becomes(200, gateway, "second")
    save(path, entry("third"))
    await becomes(200, gateway, "third")
    path.write_text(entry("fourth"))
    await becomes(200, gateway, "fourth")
    assert [await status(gateway, old) for old in ("first", "second", "third")] == [401] * 3


async def test_a_broken_or_missing_file_keeps_the_keys_and_is_logged_once(start_gateway, path):
    gateway = await start_gateway(key_file=save(path, entry("search")))

    def causes():
        return [line["cause"] for line in lines if line["event"] == "keeping the old keys"]

    with capture_logs() as lines:
        save(path, entry("ads"), '[search]\nkey = "hush')
        await until(causes)
        assert (await status(gateway, "search"), await status(gateway, "ads")) == (200, 401)
        path.unlink()
        await until(lambda: len(causes()) == 2)
        assert await status(gateway, "search") == 200
        save(path, entry("ads"))
        await becomes(200, gateway, "ads")
    broken, missing = causes()
    assert "Unterminated string" in broken
    assert "No such file" in missing
    assert "hush" not in str(lines)


async def test_half_a_file_is_not_applied_even_if_it_is_valid(start_gateway, path, monkeypatch):
    whole = entry("search") + entry("ads")
    await start_gateway(key_file=save(path, entry("search")))
    reads = [b"", entry("search", role="admin").encode()]
    with capture_logs() as lines:
        monkeypatch.setattr(keys, "read_key_file", lambda _: (reads or [whole.encode()]).pop(0))
        await until(lambda: lines)
    assert [(line["event"], line["keys"]) for line in lines] == [("key file read", 2)]


async def test_a_file_with_no_keys_admits_nobody(start_gateway, path):
    check_settings(GatewaySettings(host="0.0.0.0", key_file=save(path)))
    gateway = await start_gateway(key_file=path)
    for secret in ("", "any"):
        assert await status(gateway, secret, headers={"Host": "llm.example"}) == 401


async def test_each_role_has_its_routes_and_none_is_forgotten(worker, start_gateway, path):
    roles = ("user", "monitor", "admin")
    save(path, *(entry(role, role=role) for role in roles))
    gateway = await start_gateway(key_file=path, api_keys=("flag",))
    document = await (await gateway.http.get("/openapi.json")).json()
    routes = {
        f"{method.upper()} {route}"
        for route, methods in document["paths"].items()
        for method, operation in methods.items()
        if "security" not in operation
    }
    fleet = {"GET /metrics", "GET /v1/fleet", "GET /v1/usage"}
    assert routes | fleet == ROUTES["user"] | ROUTES["monitor"]

    async def refused(secret):
        named = {route: route.format(id="none", name="none") for route in routes | fleet}
        return {route for route in named if await status(gateway, secret, named[route]) == 403}

    assert await refused("user") == fleet
    assert await refused("monitor") == routes - fleet - {"GET /v1/models", "GET /v1/models/{name}"}
    assert await refused("admin") == await refused("flag") == set()
    assert await status(gateway, "user", "HEAD /metrics") == 403
    assert await status(gateway, "user", "GET /v1/nothing") == 404


async def test_a_route_that_the_table_lacks_is_for_admins(start_gateway, path, monkeypatch):
    monkeypatch.setitem(ROUTES, "user", ROUTES["user"] - {"GET /v1/files"})
    gateway = await start_gateway(key_file=save(path, entry("user"), entry("root", role="admin")))
    assert [await status(gateway, key, "GET /v1/files") for key in ("user", "root")] == [403, 200]


async def test_a_user_is_not_told_which_worker_answers(worker, start_gateway, path):
    gateway = await start_gateway(key_file=save(path, entry("user"), entry("root", role="admin")))
    headers = {"X-Show-Workers": "true", "X-Resumable": "true"}
    for secret in ("user", "root"):
        body = CHAT | {"stream": True}
        live = await call(gateway, secret, f"POST {CHAT_PATH}", headers, json=body)
        again = f"GET /v1/streams/{live.headers['X-Request-Id']}"
        for response in (live, await call(gateway, secret, again, headers)):
            assert (b": worker" in await response.read()) == (secret == "root")


@pytest.mark.parametrize("default", [None, MODEL])
async def test_other_models_do_not_exist_for_a_key(
    worker, start_gateway, path, redis_server, cell, default
):
    save(path, entry("search", models=["own"]))
    gateway = await start_gateway(key_file=path, default_model=default)

    async def post(route, body):
        return await status(gateway, "search", f"POST {route}", json=body)

    with ScriptedWorker(redis_server.url, cell, "own", "alias"):
        listed = await (await call(gateway, "search", "GET /v1/models")).json()
        assert [model["id"] for model in listed["data"]] == ["alias", "own"]
        assert await status(gateway, "search", f"GET /v1/models/{MODEL}") == 404
        for route, body in (BODIES | {"/tokenize": {"prompt": "a"}}).items():
            for model, expected in (("own", 200), ("alias", 200), (MODEL, 404), ("other", 404)):
                assert await post(route, body | {"model": model}) == expected, (route, model)
        assert await post("/tokenize", {"prompt": "a"}) == 200
    assert not worker.jobs


@pytest.mark.parametrize("default", [None, MODEL])
async def test_batch_lines_keep_to_their_keys_models_on_any_gateway(
    worker, start_gateway, path, redis_server, cell, default
):
    await start_gateway(api_keys=("flag",), default_model=default)  # It dispatches the lines.
    save(path, entry("search", form="sha256", models=["own"]))
    gateway = await start_gateway(key_file=path, default_model=default)
    sdk = gateway.sdk.with_options(api_key="search")
    with ScriptedWorker(redis_server.url, cell, "own"):
        lines = b"\n".join([line("own", model="own"), line("other")])
        file = await sdk.files.create(file=lines, purpose="batch")
        batch = await sdk.batches.create(
            input_file_id=file.id, endpoint=CHAT_PATH, completion_window="24h"
        )
        async with asyncio.timeout(30):
            while (batch := await sdk.batches.retrieve(batch.id)).status not in ENDED:
                await asyncio.sleep(0.02)
    assert not worker.jobs
    files = [await sdk.files.content(id) for id in (batch.output_file_id, batch.error_file_id)]
    assert outcomes([json.loads(file.text) for file in files]) == {"own": 200, "other": 404}


@pytest.mark.parametrize("form", ["key", "sha256"])
async def test_stored_things_follow_a_key_into_the_file_and_to_a_new_secret(
    worker, start_gateway, path, form
):
    stored = await store(await start_gateway(api_keys=("old",)), "old")
    gateway = await start_gateway(key_file=save(path, entry("search", "old", form)))
    if form == "sha256":  # Only the secret itself leads to what it has stored.
        assert await status(gateway, "old", stored) == 200
    save(path, entry("search", "new", form))
    await becomes(200, gateway, "new", stored)
    assert await status(gateway, "old", stored) == 401
    assert await status(await start_gateway(key_file=path), "new", stored) == 200


@pytest.mark.parametrize("form", ["key", "sha256"])
async def test_a_reused_secret_opens_nothing_of_its_former_name(worker, start_gateway, path, form):
    gateway = await start_gateway(key_file=save(path, entry("search", "old", form)))
    stored = await store(gateway, "old")
    save(path, entry("ads", "old", form))
    await becomes(404, gateway, "old", stored)
    own = await store(gateway, "old")

    other = await start_gateway(
        key_file=save(path, entry("search", "new", form), entry("ads", "old", form))
    )
    assert [await status(other, "old", route) for route in (stored, own)] == [404, 200]
    assert [await status(other, "new", route) for route in (stored, own)] == [200, 404]
    with pytest.raises(SetupError, match=r"a secret that \[search\] has replaced"):
        await start_gateway(api_keys=("old",))


async def test_gateways_agree_again_after_redis_has_lost_the_names(
    worker, start_gateway, path, redis_server, cell
):
    first = await start_gateway(key_file=save(path, entry("search", "old")))
    save(path, entry("search", "new"))
    await becomes(200, first, "new")
    redis_server.client.delete(*(Keys(cell).prefix + key for key in ("owners:1", "tenants:1")))
    second = await start_gateway(key_file=path)
    await becomes(200, first, "new", await store(second, "new"))


async def test_a_monitor_reads_metrics_while_redis_is_away(start_gateway, path, tmp_path):
    save(path, entry("prometheus", form="sha256", role="monitor"))
    with RedisServer(tmp_path) as redis:
        gateway = await start_gateway(redis.url, key_file=path)
    assert await status(gateway, "prometheus", "GET /metrics") == 200


async def test_rate_headers_come_with_replies_streams_and_refusals(worker, start_gateway, path):
    save(path, entry("search", requests_per_minute=2, tokens_per_minute=10**6))
    origin = "https://app.example"
    gateways = [await start_gateway(key_file=path, cors_origins=(origin,)) for _ in range(2)]
    seen = []
    for gateway, stream in zip([*gateways, gateways[0]], (False, True, True), strict=True):
        body = CHAT | {"stream": stream}
        response = await call(gateway, "search", f"POST {CHAT_PATH}", {"Origin": origin}, json=body)
        await response.read()
        headers = {name.lower(): value for name, value in response.headers.items()}
        rates = {name for name in headers if name.startswith("x-ratelimit-")}
        assert len(rates) == 6
        assert rates < set(headers["access-control-expose-headers"].lower().split(", "))
        seen.append((response.status, headers["x-ratelimit-remaining-requests"]))
    assert seen == [(200, "1"), (200, "0"), (429, "0")]
    assert 0 < int(headers["retry-after"]) <= 30
