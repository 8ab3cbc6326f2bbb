"""What the tests of an engine with cache tiers share."""

import pytest

from tests.worker.engine.support import sequence


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """These models compute faster than any disk loads, and a busy machine must not decide."""
    monkeypatch.setattr("tailrace.worker.engine.cache.tiered._SLACK", 60)
    monkeypatch.setattr("tailrace.worker.engine.cache.tiered._PATIENCE", 60)


def request(prompt, count, **fields):
    return sequence(prompt, count, logprobs=0, sampling={"temperature": 1.0, "seed": 3}, **fields)
