"""Fuzzes the HTTP API, the output parser and the batch reader, each for some seconds.

python -m tests.fuzz [api] [parser] [batches] [--seconds 300] [--seed N]
"""

import argparse
import faulthandler
import logging
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

import structlog

from tests.fuzz import batches, parser
from tests.fuzz.api import HUNG_AFTER, Campaign
from tests.support.checkpoints import tiny_checkpoint
from tests.support.deployment import Deployment
from tests.support.models import download
from tests.support.openapi import operations
from tests.support.processes import RedisServer

_EXAMPLES, _BRED = 25, 800  # In a round: for each route, and in all.


def fuzz_api(seed, seconds):
    with tempfile.TemporaryDirectory() as name, RedisServer(folder := Path(name)) as redis:
        with Deployment(folder, redis.url, "fuzz") as deployment:
            campaign = Campaign(deployment, tiny_checkpoint(folder / "model", tokenizer=download()))
            end, turn = time.monotonic() + seconds, 0
            while time.monotonic() < end:
                campaign.run(seed + turn, _EXAMPLES)
                campaign.breed(_BRED)
                turn += 1
            campaign.run(seed, 1, boundaries=seconds)
            findings = campaign.conclude()
        never = sorted(set(operations()) - campaign.succeeded)
        return dict(campaign.counts) | {"routes that never gave 200": never}, findings


def fuzz_function(check, seed, seconds):
    """A case is repeated by `check(random.Random(its seed))`."""
    end, findings, cases = time.monotonic() + seconds, {}, 0
    while time.monotonic() < end:
        faulthandler.dump_traceback_later(HUNG_AFTER, exit=True)
        try:
            check(random.Random(seed + cases))
        except Exception as error:
            place = str(traceback.extract_tb(error.__traceback__)[-1])
            findings.setdefault(place, f"Seed {seed + cases}: {place} {error!a}")
        cases += 1
    faulthandler.cancel_dump_traceback_later()
    return {"cases": cases}, list(findings.values())


TARGETS = {
    "api": fuzz_api,
    "parser": lambda *terms: fuzz_function(parser.check, *terms),
    "batches": lambda *terms: fuzz_function(batches.check, *terms),
}


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("targets", nargs="*", default=list(TARGETS))
    flags.add_argument("--seconds", type=int, default=300)
    flags.add_argument("--seed", type=int, default=random.getrandbits(32))
    arguments, failed = flags.parse_args(), False
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
    for name in arguments.targets:
        counts, findings = TARGETS[name](arguments.seed, arguments.seconds)
        print(f"{name}, from seed {arguments.seed}: {len(findings)} findings in {counts}")
        for finding in findings:
            print(" ", finding[:20_000])
        failed |= bool(findings)
    sys.exit(failed)


if __name__ == "__main__":
    main()
