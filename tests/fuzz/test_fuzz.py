import random

import pytest

from tests.fuzz import batches, parser
from tests.fuzz.api import Campaign
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import Deployment


def test_generated_requests_cause_no_fault_and_get_documented_replies(
    tmp_path, redis_server, cell, smol
):
    with Deployment(tmp_path, redis_server.url, cell) as deployment:
        campaign = Campaign(deployment, tiny_checkpoint(tmp_path / "model", tokenizer=smol))
        campaign.run(seed=0, examples=5)
        campaign.breed(60)
        assert campaign.conclude() == []
    counts = campaign.counts
    assert counts["valid, answered by the worker"] > counts["valid, for a worker"] / 2


@pytest.mark.parametrize("target", [parser, batches], ids=["parser", "batches"])
def test_damaged_input_breaks_no_invariant(target):
    for seed in range(150):
        target.check(random.Random(seed))
