"""Jobs and logs as a release of format 2 stored them for SmolLM2, in released_logs.json."""

import base64
import json
from pathlib import Path

import pytest

from tailrace.protocol.events import Done
from tailrace.protocol.jobs import TEXT_FORMAT, decode_job, to_stored
from tailrace.protocol.records import unpack
from tests.worker.support import Bench

RELEASED = json.loads(Path(__file__).with_name("released_logs.json").read_text())


@pytest.fixture(scope="module")
def real(smol):
    return Bench(smol, kv_cache_size=2**26, max_model_len=512)


@pytest.mark.parametrize("name", RELEASED)
def test_released_job_is_stored_again_as_it_was(name):
    stored = RELEASED[name]["job"].encode()
    assert to_stored(decode_job(stored), {}) == (TEXT_FORMAT, stored, b"")


@pytest.mark.parametrize("name", RELEASED)
def test_released_log_goes_on_under_the_grammar_that_it_began_with(real, name):
    records = [record.events for record in unpack(base64.b64decode(RELEASED[name]["log"]))]
    assert records[0][0].fingerprint == real.model.fingerprint  # Or it would be in another pool.
    (log,) = real.finish(real.resume(records[:-4]))
    assert log.events == [event for record in records for event in record]
    assert isinstance(log.end, Done)
