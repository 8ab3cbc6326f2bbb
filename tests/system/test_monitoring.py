"""Two gateways and two workers, as a real Prometheus and a reader of their logs see them."""

import contextlib
import json
import os
import re
import shutil
import urllib.parse
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment
from tests.support.processes import Process, free_port, wait_until
from tests.support.restarting import run_once
from tests.support.tokenizers import sentencepiece

DEPLOY = Path(__file__).parents[2] / "deploy"
KEY, MARKER = "none", "xyzzy"  # The key is the one that `Gateway.client` sends.
TEMPLATE = (
    "{% for m in messages %}{{ raise_exception(m.content) if 'refuse' in m.content }}"
    "{{ m.content }}{% endfor %}"
)
GREEDY = {"model": MODEL, "temperature": 0, "extra_body": {"ignore_eos": True}}


class Prometheus(Process):
    """Runs the shipped configuration, faster and on other targets."""

    def __init__(self, folder, gateways):
        shutil.copytree(DEPLOY / "prometheus", folder)
        config = folder / "prometheus.yml"
        text = config.read_text().replace("15s", "1s").replace("/etc/prometheus", str(folder))
        text = re.sub(r"# (authorization|  credentials_file)", r"\1", text)
        targets = json.dumps([f"127.0.0.1:{gateway.port}" for gateway in gateways])
        config.write_text(text.replace('["127.0.0.1:8000"]', targets))
        (folder / "tailrace-key").write_text(KEY)
        self.address = f"127.0.0.1:{free_port()}"
        flags = [f"--config.file={config}", f"--web.listen-address={self.address}"]
        super().__init__(["prometheus", *flags], folder / "log", cwd=folder)

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            return json.load(response)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def wait_for(self, query, values):
        def has_them():
            with contextlib.suppress(OSError):
                return self.values(query) == values

        self.wait_until(has_them)

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]


def run_with_bugs(arguments):
    """It raises, quoting the job, if a job says `crash`, and dies at a new job's 30th token."""
    from tailrace.worker.jobs.running import RunningJob
    from tailrace.worker.runtime import preprocess

    def record(run, sound=RunningJob.record):
        if not run.resumed and run.claim.usage.generated_tokens >= 30:
            os._exit(9)
        sound(run)

    def prepare(stored, *rest, sound=preprocess.prepare):
        return {}[stored] if b"crash" in stored else sound(stored, *rest)

    preprocess.prepare, RunningJob.record = prepare, record
    run_once(arguments)


def chat(gateway, text, **options):
    messages = [{"role": "user", "content": text}]
    return gateway.client.chat.completions.create(messages=messages, **GREEDY | options)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, redis_server):
    folder = tmp_path_factory.mktemp("monitoring")
    words = sentencepiece(folder / "words", chat_template=TEMPLATE)
    model = tiny_checkpoint(folder / "model", tokenizer=words)
    with Deployment(folder, redis_server.url, "monitoring") as fleet:
        options = ["--kv-cache-size", "8MiB", "--lease", 2, "--log-level", "debug"]
        fleet.gateways = [fleet.gateway("--api-key", KEY, "--log-level", "debug") for _ in "ab"]
        fleet.workers = [fleet.worker(model, *options, main=run_with_bugs) for _ in "ab"]
        fleet.model = model
        fleet.prometheus = None
        if shutil.which("prometheus"):
            fleet.prometheus = fleet.enter_context(Prometheus(folder / "watch", fleet.gateways))
        for process in (*fleet.gateways, *fleet.workers):
            process.wait_ready()
        if fleet.prometheus:  # Without a scrape before the traffic, every rate would be zero.
            fleet.prometheus.wait_for("sum by (instance) (tailrace_requests_total)", [0, 0])
        yield fleet


@pytest.fixture(scope="module")
def traffic(fleet):
    """Whole replies, bad requests, a batch line, and a stream whose worker dies."""
    first, second = fleet.gateways
    prompt = f"{MARKER} " * 40
    usages = [chat(gateway, prompt, max_tokens=5, n=2).usage for gateway in (first, second) * 2]
    regex = {"extra_body": {"structured_outputs": {"regex": f"({MARKER}"}}}
    for text, options in [("refuse", {}), ("", regex), ("crash", {}), ("", {"n": MARKER})]:
        with pytest.raises(openai.APIStatusError):
            chat(first, f"{MARKER} {text}", **options)

    body = {"model": MODEL, "prompt": MARKER, "max_tokens": 3}
    line = {"custom_id": MARKER, "method": "POST", "url": "/v1/completions", "body": body}
    fleet.redis.xadd(f"{fleet.keys.prefix}inbox", {"batch": MARKER, "line": json.dumps(line)})
    ((_, result),) = wait_until(lambda: fleet.redis.xrange(f"{fleet.keys.prefix}results:{MARKER}"))
    answer = json.loads(result[b"line"])["response"]
    usages.append(openai.types.CompletionUsage(**answer["body"]["usage"]))

    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = chat(second, prompt, max_tokens=60, **streamed)
    moved = chunks.response.headers["X-Request-Id"]
    usages.append([*chunks][-1].usage)
    return SimpleNamespace(usages=usages, moved=moved, line=answer["request_id"])


@pytest.fixture(scope="module")
def prometheus(fleet, traffic):
    """Once it has seen the end of the traffic through both gateways, and applied its rules."""
    if not (prometheus := fleet.prometheus):
        pytest.skip("needs prometheus")

    ended = "sum by (instance) (tailrace_request_duration_seconds_count)"
    prometheus.wait_for(ended, [len(traffic.usages)] * 2)
    for _ in range(2):  # A group of rules may read what another has recorded.
        last = max(rule["lastEvaluation"] for rule in prometheus.rules())
        wait_until(
            lambda last=last: all(rule["lastEvaluation"] > last for rule in prometheus.rules()),
            interval=0.2,
        )
    return prometheus


def dashboard_queries():
    dashboard = json.loads((DEPLOY / "grafana/tailrace.json").read_text())
    queries = [each["expr"] for panel in dashboard["panels"] for each in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"]:
        queries += re.findall(r"label_values\((\w+),", variable["query"])
        value = variable.get("allValue") or variable["query"].split(",")[0]
        queries = [query.replace(f"${variable['name']}", value) for query in queries]
    return queries


def test_totals_through_the_rules_are_what_clients_were_told(prometheus, traffic):
    told = {
        "prompt": sum(usage.prompt_tokens for usage in traffic.usages),
        "cached": sum(usage.prompt_tokens_details.cached_tokens for usage in traffic.usages),
        "generated": sum(usage.completion_tokens for usage in traffic.usages),
    }
    for name, tokens in told.items():
        assert prometheus.values(f"sum(fleet:tailrace_{name}_tokens:total)") == [tokens] != [0]
        assert prometheus.values(f"sum(tailrace_{name}_tokens_total)") == [2 * tokens]
    outcomes = prometheus.get("query", query="fleet:tailrace_requests:total > 0")["result"]
    assert {(s["metric"]["kind"], s["metric"]["outcome"]): s["value"][1] for s in outcomes} == {
        ("online", "completed"): "5",
        ("online", "rejected"): "2",
        ("online", "failed"): "1",
        ("batch", "completed"): "1",
    }


def test_takeover_counts_once(prometheus):
    assert prometheus.values("fleet:tailrace_takeovers:total > 0") == [1]
    assert prometheus.values('fleet:tailrace_takeovers:total{cause="death"} > 0') == [1]
    for name in ("queue_time", "time_to_first_token"):
        assert prometheus.values(f'tailrace_{name}_seconds_count{{kind="online"}} > 0') == [5, 5]
    assert prometheus.values(f'sum(fleet:tailrace_workers:now{{model="{MODEL}"}})') == [1]


def test_workers_own_counts_arrive_with_their_heartbeats(prometheus):
    query = 'tailrace_inter_token_latency_seconds_count{kind="online"} >= 25'
    assert wait_until(lambda: prometheus.values(query), interval=0.2)


def test_every_query_runs_and_names_only_metrics_that_exist(prometheus):
    rules = prometheus.rules()
    assert {rule["health"] for rule in rules} == {"ok"}
    known = set(prometheus.get("label/__name__/values"))
    # This Redis has no limit, so the metric has no sample.
    limits = {"tailrace_redis_memory_limit_bytes", "tailrace_shard_memory_limit_bytes"}
    assert limits <= prometheus.get("metadata").keys()
    known |= {*limits, "fleet:tailrace_redis_memory_limit_bytes:now"}
    for query in [*dashboard_queries(), *(rule["query"] for rule in rules)]:
        names = set(re.findall(r"[\w:]*tailrace_[\w:]+", query))
        assert names
        assert names <= known, query
        prometheus.values(query)
    assert [query for query in dashboard_queries() if not prometheus.values(query)] == [
        query for query in dashboard_queries() if "limit_bytes" in query
    ]


def test_logs_are_json_and_hold_no_text_of_a_client(fleet, traffic):
    for process in (*fleet.gateways, *fleet.workers):
        assert MARKER not in process.output
        for line in process.output.splitlines():
            assert {"event", "level", "timestamp"} <= json.loads(line).keys()
    (crash,) = (line for each in fleet.workers for line in each.logged("preparing a job failed"))
    assert "KeyError" in crash["exception"]


def test_one_id_follows_a_request_through_the_logs(fleet, traffic):
    def story(request_id, last):
        def lines():
            outputs = (each.output.splitlines() for each in (*fleet.gateways, *fleet.workers))
            found = [json.loads(line) for lines in outputs for line in lines if request_id in line]
            return {line["event"]: line for line in found}

        wait_until(lambda: {"job ended", last} <= lines().keys())
        return lines()

    stream = story(traffic.moved, "request")
    assert stream.keys() >= {"job started", "job resumed", "job ended", "request"}
    assert stream["job ended"]["completion_tokens"] == traffic.usages[-1].completion_tokens
    line = story(traffic.line, "batch line")
    assert line["batch line"]["batch"] == line["job started"]["batch"] == line["job ended"]["batch"]


def test_flag_puts_prompts_and_outputs_in_the_log(fleet, tmp_path, redis_server, cell):
    with Deployment(tmp_path, redis_server.url, cell) as other:
        worker = other.worker(fleet.model, "--kv-cache-size", "8MiB", "--log-prompts")
        chat(other.gateway("--expect-model", MODEL).wait_ready(), MARKER, max_tokens=4)
        (ended,) = wait_until(lambda: worker.logged("job ended"))
    assert MARKER in ended["prompts"][0]
    assert len(ended["outputs"]) == 1
