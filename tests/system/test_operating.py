"""An operator's commands, against a real worker."""

import json

from click.testing import CliRunner

from tailrace.cli.main import main
from tailrace.protocol.jobs import Generate, Job, RawText, Sampling, Stopping, new_job_id
from tests.protocol.admin.support import bury_as_released
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import MODEL, Deployment


def test_worker_answers_a_dead_letter_and_drains_without_cutting_a_stream(
    tmp_path, redis_server, cell, smol, monkeypatch
):
    def operate(*words):
        result = CliRunner().invoke(main, [*words, "--redis-url", redis_server.url, "--cell", cell])
        assert result.exit_code == 0, result.output
        return result.stdout

    def ask(**options):
        return gateway.client.completions.create(model=MODEL, prompt="Hi", temperature=0, **options)

    monkeypatch.setattr("tailrace.cli.fleet.drain._GONE_AFTER", 0.1)
    with Deployment(tmp_path, redis_server.url, cell) as fleet:
        model = tiny_checkpoint(tmp_path / "model", tokenizer=smol)
        gateway, worker = fleet.gateway(), fleet.worker(model, "--lease", 1, "--grace-period", 120)
        gateway.wait_ready()
        worker.wait_ready()

        terms = {"sampling": Sampling(temperature=0), "stopping": Stopping(max_tokens=8)}
        bury_as_released(fleet.redis, cell, Job(new_job_id(), Generate((RawText("Hi"),), **terms)))
        (choice,) = json.loads(operate("dead", "retry", "--all", "--json"))["choices"]
        assert choice["text"] == ask(max_tokens=8).choices[0].text

        status = json.loads(operate("status", "--json"))
        (listed,) = status["workers"]
        assert (listed["pid"], listed["device"], status["problems"]) == (worker.pid, "cpu", [])
        assert status["totals"][MODEL]["generated_tokens"] == 16

        chunks = ask(max_tokens=400, stream=True, extra_body={"ignore_eos": True})
        next(chunks)
        said = operate("drain", listed["id"][:4], "--wait")
        assert "No other worker serves m" in said
        assert said.endswith("has gone.\n")
        assert worker.popen.wait(30) == 0
        assert list(chunks)[-1].choices[0].finish_reason == "length"
