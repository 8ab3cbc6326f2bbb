import asyncio
import json

import pytest

from tailrace.gateway.http.access import check_exposure
from tailrace.gateway.settings import GatewaySettings
from tailrace.protocol.errors import SetupError
from tests.gateway.support import BODIES, CHAT, CHAT_PATH
from tests.support.browser import CHROMIUM, chromium

HOST, ORIGIN = "host_not_allowed", "origin_not_allowed"


async def refusal(gateway, host, origin=None, path="/v1/files", **more):
    headers = {"Host": host} | ({"Origin": origin} if origin else {}) | more
    response = await gateway.http.get(path, headers=headers)
    if response.status == 200:
        return None
    assert response.status == 403
    return (await response.json())["error"]["code"]


async def test_with_no_key_only_addresses_and_known_names_are_answered(start_gateway):
    gateway = await start_gateway(allowed_hosts=("LLM.example",), host="box")
    known = ["localhost", "LocalHost.:81", "10.0.0.7:8000", "[::1]:8000", "llm.example:443", "box"]
    for host in known:
        assert await refusal(gateway, host) is None, host
    unknown = ["other.example", "localhost.other.example", "127.0.0.1.other.example:8000"]
    for host in [*unknown, "a.llm.example", "[::1", "localhost:port", "é"]:
        assert await refusal(gateway, host) == HOST, host
        assert await refusal(gateway, host, f"http://{host}", "/") == HOST
    for probe in ("/health", "/ready"):
        assert await refusal(gateway, "balancer.example", path=probe) is None


async def test_with_no_key_only_its_own_pages_and_chosen_origins_may_call(start_gateway):
    gateway = await start_gateway(
        allowed_hosts=("llm.example",), cors_origins=("https://app.example",)
    )
    for host, origin, expected in [
        ("localhost:8000", "http://localhost:8000", None),
        ("[::1]:8000", "http://[::1]:8000", None),
        ("localhost:80", "http://localhost", None),
        ("localhost:8000", "https://app.example", None),
        ("llm.example", "https://llm.example", None),
        ("llm.example", "https://llm.example:8443", None),  # The proxy dropped the port.
        ("127.0.0.1:8000", "https://llm.example", None),  # It put our address in its name's place.
        ("localhost:8000", "https://other.example", ORIGIN),
        ("localhost:8000", "http://localhost:3000", ORIGIN),
        ("localhost", "http://localhost:3000", ORIGIN),
        ("llm.example:8000", "http://llm.example:3000", ORIGIN),
        ("127.0.0.1:8000", "http://10.0.0.7:8000", ORIGIN),
        ("localhost:8000", "http://app.example", ORIGIN),
        ("localhost:8000", "null", ORIGIN),
        ("localhost:8000", "http://[", ORIGIN),
        ("localhost:8000", "http://localhost:port", ORIGIN),
    ]:
        assert await refusal(gateway, host, origin) == expected, (host, origin)


async def test_console_behind_a_proxy_that_rewrites_the_host_needs_no_flag(start_gateway):
    gateway, call = await start_gateway(), ("127.0.0.1:8000", "https://llm.example")
    assert await refusal(gateway, *call, **{"Sec-Fetch-Site": "same-origin"}) is None
    assert await refusal(gateway, *call, **{"Sec-Fetch-Site": "same-site"}) == ORIGIN


async def test_post_that_needs_no_preflight_starts_no_job(gateway, worker):
    for path, body in BODIES.items():
        headers = {"Origin": "https://other.example", "Content-Type": "text/plain"}
        response = await gateway.http.post(path, json=body, headers=headers)
        reply = await response.json()
        assert (response.status, reply["error"]["type"]) == (403, "permission_error")
        assert ("type" in reply) == (path == "/v1/messages")
    assert not worker.jobs


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
async def test_in_a_browser_the_console_starts_a_job_and_another_ports_page_does_not(
    gateway, start_gateway, worker
):
    other = await start_gateway()
    post = (
        "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(r => r.text())"
    )

    def browse():
        with chromium() as browser:
            page = browser.new_page()
            for url in (f"{other.url}/health", gateway.url):
                page.goto(url)
                page.evaluate(post, [gateway.url + CHAT_PATH, json.dumps(CHAT)])
                yield len(worker.jobs)

    assert await asyncio.to_thread(list, browse()) == [0, 1]


async def test_no_auth_lifts_the_check_of_the_host_alone_and_a_key_lifts_both(start_gateway):
    call = ("llm.example", "https://other.example")
    unguarded = await start_gateway(no_auth=True)
    assert await refusal(unguarded, "llm.example", "https://llm.example") is None
    assert await refusal(unguarded, *call) == ORIGIN
    assert await refusal(await start_gateway(no_auth=True, cors_origins=("*",)), *call) is None
    keyed = await start_gateway(api_keys=("key",), no_auth=True)
    assert await refusal(keyed, *call, Authorization="Bearer key") is None
    assert (await keyed.http.get("/v1/files")).status == 401


@pytest.mark.parametrize("wide", ["0.0.0.0", "::", "192.0.2.1"])
@pytest.mark.parametrize("loopback", ["localhost", "127.0.0.2", "[::1]"])
def test_beyond_loopback_takes_a_key_or_no_auth(wide, loopback):
    check_exposure(GatewaySettings(host=loopback))
    check_exposure(GatewaySettings(host=wide, published_host=loopback))
    check_exposure(GatewaySettings(host=wide, api_keys=("key",)))
    check_exposure(GatewaySettings(host=wide, no_auth=True))
    for where in ({"host": wide}, {"host": "0.0.0.0", "published_host": wide}):
        with pytest.raises(SetupError, match="With no API key"):
            check_exposure(GatewaySettings(**where))
