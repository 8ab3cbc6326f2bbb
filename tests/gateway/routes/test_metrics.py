"""`GET /metrics`, on a gateway in this process."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tailrace.protocol.metrics.totals import TIER_COUNTERS
from tailrace.protocol.queue.producer import Producer
from tailrace.worker.engine.cache.stats import TierStats
from tailrace.worker.runtime.tiers import tier_counters, tier_reports
from tests.gateway.support import CHAT, CHAT_PATH, MODEL
from tests.gateway.worker import ScriptedWorker
from tests.protocol.support import CARD, Hands, job, report
from tests.support.processes import RedisServer

MANUAL = Path(__file__).parents[3] / "docs/monitoring.md"


async def scrape(gateway, **options):
    async with gateway.http.get("/metrics", **options) as response:
        assert response.status == 200
        families = text_string_to_metric_families(await response.text())
    return [family for family in families if family.name.startswith("tailrace_")]


def total(families, name, **labels):
    samples = [s for family in families for s in family.samples if s.name == f"tailrace_{name}"]
    return sum(s.value for s in samples if labels.items() <= s.labels.items())


async def test_metrics_need_the_key(worker, start_gateway):
    gateway = await start_gateway(api_keys=("sesame",))
    assert (await gateway.http.get("/metrics")).status == 401
    families = await scrape(gateway, headers={"Authorization": "Bearer sesame"})
    assert total(families, "gateway_http_requests_total", route="/metrics", status="401") == 1


async def test_every_gateway_has_the_fleets_figures_and_only_its_own_http(gateway, start_gateway):
    reply = await gateway.sdk.chat.completions.create(**CHAT)
    here, there = await scrape(gateway), await scrape(await start_gateway())
    for families in (here, there):
        assert total(families, "generated_tokens_total") == reply.usage.completion_tokens
        assert total(families, "requests_total", model=MODEL, outcome="completed") == 1
        assert total(families, "time_to_first_token_seconds_bucket", le="+Inf") == 1
    assert [total(each, "gateway_http_requests_total") for each in (here, there)] == [1, 0]


async def test_gauges_show_what_waits_and_what_runs(start_gateway, redis_server, cell):
    gateway, worker = await start_gateway(), Hands(redis_server.url, cell, lease=60)
    worker.announce()
    worker.heartbeat(8, report(jobs=1, sequences=2, pages=9, free_pages=5))
    async with Producer(redis_server.url, cell) as queue, queue.submit(job(), CARD):
        worker.claim_all()
        async with queue.submit(job(), CARD), queue.submit(job(), CARD):
            families = await scrape(gateway)
    assert total(families, "workers", model="m", state="busy") == 1
    assert total(families, "waiting_jobs", priority="unprepared") == 2
    names = ["running_jobs", "sequences", "max_sequences", "kv_cache_pages", "kv_cache_used_pages"]
    assert [total(families, name) for name in names] == [1, 2, 8, 9, 4]
    assert total(families, "queue_bytes") > 0
    assert total(families, "redis_memory_used_bytes") > 0


async def test_tiers_add_up_and_a_shared_folder_counts_once(start_gateway, redis_server, cell):
    gateway = await start_gateway()
    totals = {name: number for number, name in enumerate(TIER_COUNTERS, 1)}
    for model, folder, used in [("m", "a", 30), ("m", "a", 31), ("n", "a", 29), ("m", "b", 5)]:
        host = TierStats(
            **totals, size=10, used=4, tokens=0, restores=True, shared_id="", folder_id=""
        )
        tiers = {"host": host, "disk": host._replace(size=100, used=used, folder_id=folder)}
        worker = Hands(redis_server.url, cell, names=[model], lease=60)
        worker.heartbeat(8, report(model=model, tiers=tier_reports(tiers)))
        worker.count(tier_counters(tiers))
    families = await scrape(gateway)
    for tier, sizes in {"host": [16, 40], "disk": [36, 200]}.items():
        assert [total(families, f"tier_{x}_bytes", tier=tier) for x in ("used", "size")] == sizes
        counts = [total(families, f"tier_{x}_total", model="m", tier=tier) for x in TIER_COUNTERS]
        assert counts == [3, 6, 9, 12, 15, 18]


async def test_no_label_holds_a_clients_text(gateway):
    await gateway.http.get("/xyzzy")
    await gateway.http.get("/v1/models/xyzzy")
    await gateway.http.post(CHAT_PATH, json=CHAT | {"model": "xyzzy"})
    families = await scrape(gateway)
    assert total(families, "gateway_http_requests_total", status="404") == 3
    assert "xyzzy" not in repr(families)


async def test_with_redis_away_the_fleets_figures_are_absent_not_zero(
    start_gateway, tmp_path, cell
):
    with RedisServer(tmp_path) as server, ScriptedWorker(server.url, cell, MODEL):
        gateway = await start_gateway(server.url)
        assert total(await scrape(gateway), "gateway_redis_up") == 1
    families = await scrape(gateway)
    assert total(families, "gateway_redis_up") == 0
    assert all(family.name.startswith("tailrace_gateway_") for family in families)


async def test_manual_lists_each_metric_with_its_labels(gateway, redis_server, request):
    redis_server.client.config_set("maxmemory", 2**40)  # Or a limit has no sample.
    request.addfinalizer(lambda: redis_server.client.config_set("maxmemory", 0))
    await gateway.sdk.chat.completions.create(**CHAT)  # A key's series begin with its first.
    await scrape(gateway)
    exposed = {}
    for family in await scrape(gateway):
        labels = {name for sample in family.samples for name in sample.labels}
        name = family.name + ("_total" if family.type == "counter" else "")
        exposed[name] = labels - {"cell", "le"}
    manual = MANUAL.read_text()
    rows = re.findall(r"^\| `(tailrace_\w+)` \|([^|]*)\|", manual, re.MULTILINE)
    assert {name: set(re.findall(r"`(\w+)`", labels)) for name, labels in rows} == exposed
    assert set(re.findall(r"(?<![\w:])tailrace_\w+", manual)) <= set(exposed)
