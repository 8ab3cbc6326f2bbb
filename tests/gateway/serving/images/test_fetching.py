import asyncio

import pytest

from tailrace.gateway.batches import feeder
from tailrace.gateway.batches.store import BatchStore
from tailrace.gateway.http.limits import MAX_FETCHED_IMAGES, MAX_REDIRECTS
from tailrace.gateway.serving import images
from tailrace.protocol.jobs import images_in
from tests.gateway import script
from tests.gateway.batches.support import InboxProducer, line, numbered, outcomes
from tests.gateway.serving.images.support import received, show
from tests.gateway.support import MODEL, until
from tests.support.images import anthropic_part, asking, chat_part, responses_part


@pytest.fixture
async def listing(start_gateway, worker, host):
    return await start_gateway(picture_hosts=(host.name,), max_body_size=50_000)


async def refusal(gateway, *links):
    status, error = await show(gateway, *links)
    assert (status, error["code"]) == (400, "invalid_image_url")
    assert error["param"].startswith("messages[0].content[")
    return error["message"]


async def test_nothing_is_fetched_unless_hosts_are_listed(gateway, host):
    assert "--picture-host" in await refusal(gateway, f"{host.url}/a")
    assert not host.requests


async def test_each_api_fetches_from_a_listed_host(listing, worker, host):
    link = f"{host.url}/redirect?to=/a"
    assert await show(listing, link, b"own", link) == (200, None)
    assert received(worker) == [("user", b"/a", b"own", b"/a")]
    assert len(host.requests) == 2
    blocks = asking(anthropic_part(f"{host.url}/b"))
    await listing.claude.messages.create(model=MODEL, max_tokens=9, messages=blocks)
    assert received(worker) == [("user", b"/b")]
    await listing.sdk.responses.create(model=MODEL, input=asking(responses_part(f"{host.url}/c")))
    assert received(worker) == [("user", b"/c")]


async def test_list_is_checked_first_and_on_every_redirect(listing, host, start_host, tmp_path):
    other = await start_host()
    (file := tmp_path / "a.png").write_bytes(b"a")
    for link, cause in [
        (f"{other.url}/a", "not listed"),
        (f"http://localhost:{host.port}/a", "not listed"),
        (f"http://{host.name}@{other.name}/a", "user name"),
        (f"http://me:secret@{host.name}/a", "user name"),
        (file.as_uri(), "http://"),
        (f"ftp://{host.name}/a", "http://"),
        ("http://[/a", "malformed"),
    ]:
        host.requests.clear()
        assert cause in await refusal(listing, f"{host.url}/fine", link)
        assert not host.requests
        if cause != "malformed":
            message = await refusal(listing, f"{host.url}/redirect?to=/redirect?to={link}")
            assert "redirects" in message
            assert cause in message
            assert len(host.requests) == 2
    assert not other.requests


async def test_redirects_count_and_size_are_capped(listing, host):
    assert "redirects more than" in await refusal(listing, f"{host.url}/redirect")
    assert len(host.requests) == 1 + MAX_REDIRECTS
    assert "status 404" in await refusal(listing, f"{host.url}/missing")
    assert await show(listing, f"{host.url}/zeros/50000") == (200, None)
    assert "50000 bytes" in await refusal(listing, f"{host.url}/zeros/5000000")
    assert "together" in await refusal(listing, *(f"{host.url}/zeros/3000{n}" for n in range(2)))
    _, error = await show(listing, *(f"{host.url}/{n}" for n in range(MAX_FETCHED_IMAGES + 1)))
    assert error["code"] == "too_many_images"


async def test_links_of_the_history_make_way_for_the_question(listing, worker, host):
    worker.script = script.saying()  # To a prompt of any length.

    async def ask(past, question):
        said = {"role": "assistant", "content": "I see."}
        messages = [*asking(*map(chat_part, past)), said, *asking(chat_part(question))]
        await listing.sdk.chat.completions.create(model=MODEL, messages=messages)
        return received(worker)

    past, _, question = await ask([f"{host.url}/{n}" for n in range(40)], f"{host.url}/new")
    assert past[1].count("too many images") == 16
    assert past[2:] == tuple(b"/%d" % n for n in range(16, 40))
    assert question == ("user", b"/new")
    past, _, question = await ask([f"{host.url}/zeros/30000"], f"{host.url}/zeros/30001")
    assert "could not be loaded" in past[1]
    assert question == ("user", bytes(30001))


async def test_host_that_never_answers_is_given_up(start_gateway, worker, host):
    gateway = await start_gateway(picture_hosts=(host.name,), picture_timeout=0.1)
    assert "within 0.1 s" in await refusal(gateway, f"{host.url}/slow/a")


async def test_no_proxy_credential_or_cookie_is_used(
    start_gateway, worker, host, start_host, monkeypatch, tmp_path
):
    proxy, name = await start_host(), f"localhost:{host.port}"  # An address would keep no cookie.
    (netrc := tmp_path / "netrc").write_text("default login me password secret\n")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    gateway = await start_gateway(picture_hosts=(name.upper(),))
    for _ in range(2):
        status = await show(gateway, f"http://{name}/a", headers={"Authorization": "Bearer key"})
        assert status == (200, None)
    assert not proxy.requests
    assert not {"Authorization", "Cookie"} & set(host.requests[1].headers)


async def test_repeat_joins_its_job_although_the_host_has_gone(listing, host):
    for _ in range(2):
        status = await show(listing, f"{host.url}/a", headers={"Idempotency-Key": "k"})
        assert status == (200, None)
        await host.stop()
    assert "fetching it failed" in await refusal(listing, f"{host.url}/a")


async def test_slow_host_holds_up_no_other_request_or_line(
    start_gateway, worker, host, redis_server, cell
):
    def showing(name, image):
        return line(name, messages=asking(chat_part(image)))

    gateway = await start_gateway(picture_hosts=(host.name,), picture_timeout=100)
    waiting = asyncio.create_task(show(gateway, f"{host.url}/slow/online"))
    producer = InboxProducer(redis_server.client, cell)
    slow = {f"/slow/{number}" for number in range(70)}  # More than a window.
    producer.send(showing(path, host.url + path) for path in slow)
    await until(lambda: len(host.requests) > 1)
    producer.send([line("text"), showing("inline", b"a"), showing("broken", "data:,")])
    producer.send([showing("quick", f"{host.url}/a"), showing("gone", f"{host.url}/missing")], "c")

    assert await show(gateway, f"{host.url}/a") == (200, None)
    assert outcomes(await producer.results(2, "c")) == {"quick": 200, "gone": 400}
    await until(lambda: producer.count() == 3)
    ahead = {"text": 200, "inline": 200, "broken": 400}
    assert outcomes(producer.read()) == ahead

    host.release.set()
    assert await waiting == (200, None)
    assert outcomes(await producer.results(73)) == ahead | dict.fromkeys(slow, 200)
    shown = [
        worker.image_data_by_job[j.id][p.source] for j in worker.jobs for p in images_in(j.task)
    ]
    assert {path.encode() for path in slow} <= set(shown)
    assert len([request for request in host.requests if request.path in slow]) == 70
    assert producer.kinds_of_key() <= {"results", "seen", "job", "log"}


async def test_fetched_lines_go_to_redis_a_few_at_a_time(
    start_gateway, worker, host, redis_server, cell, monkeypatch
):
    sizes, run = [], BatchStore.run

    def measuring(store, script, *arguments):
        sizes.append(sum(len(argument) for argument in arguments if isinstance(argument, bytes)))
        return run(store, script, *arguments)

    monkeypatch.setattr(BatchStore, "run", measuring)
    monkeypatch.setattr(feeder, "_ROUND_BYTES", 50_000)
    await start_gateway(picture_hosts=(host.name,))
    producer = InboxProducer(redis_server.client, cell)
    messages = asking(chat_part(f"{host.url}/zeros/30000"))
    producer.send(numbered(8, messages=messages))
    assert set(outcomes(await producer.results(8)).values()) == {200}
    assert max(sizes) < 90_000


async def test_a_keys_fetches_are_bounded_together_and_leave_room_for_others(
    start_gateway, worker, host, redis_server, cell, monkeypatch
):
    monkeypatch.setattr(images, "MAX_FETCHING_BYTES", 2 * images._CONNECTION + 1000)
    monkeypatch.setattr("random.uniform", lambda *bounds: 0.01)
    gateway = await start_gateway(picture_hosts=(host.name,), max_body_size=50_000)
    first = asyncio.create_task(show(gateway, f"{host.url}/slow/1"))
    await until(lambda: host.requests)
    for links in (["/a", "/b"], ["/zeros/2000"]):  # Too many connections, and too many bytes.
        status, error = await show(gateway, *(host.url + link for link in links))
        assert (status, error["code"]) == (429, "too_many_fetches")

    producer = InboxProducer(redis_server.client, cell)
    producer.send([line("a", messages=asking(chat_part(f"{host.url}/zeros/2000")))])
    assert outcomes(await producer.results(1)) == {"a": 200}
    host.release.set()
    assert await first == (200, None)
    assert await show(gateway, f"{host.url}/a", f"{host.url}/b") == (200, None)


async def test_a_client_that_leaves_gives_back_the_room_that_its_fetches_held(
    start_gateway, worker, host, monkeypatch
):
    monkeypatch.setattr(images, "MAX_FETCHING_BYTES", 2 * images._CONNECTION + 1000)
    gateway = await start_gateway(picture_hosts=(host.name,), max_body_size=50_000)
    leaving = asyncio.create_task(show(gateway, f"{host.url}/zeros/600", f"{host.url}/slow/1"))
    await until(lambda: len(host.requests) == 2)
    (slow,) = (request for request in host.requests if request.path == "/slow/1")
    leaving.cancel()
    await until(lambda: slow.transport is None)
    assert await show(gateway, f"{host.url}/zeros/600", f"{host.url}/zeros/400") == (200, None)
