"""Carries streams and batches through seeded faults, and checks each against a run without any.

python -m tests.support.chaos [--redis one] [--streams 10000] [--lines 20000] [--faults 500]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from tests.support.chaos.sandbox import NEEDS, Sandbox, is_possible

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--redis", choices=["one", "cluster"], help="unset, one and then the other")
parser.add_argument("--streams", type=int, default=10_000)
parser.add_argument("--lines", type=int, default=20_000)
parser.add_argument("--faults", type=int, default=500)
parser.add_argument("--kinds", nargs="+", help="only these kinds of fault, as faults.py names them")
parser.add_argument("--seed", type=int, default=0)
terms = vars(parser.parse_args())
if terms["streams"] < terms["faults"]:
    parser.error("each fault needs a stream to strike")
if not is_possible():
    sys.exit(f"This {NEEDS}; see docs/performance.md")

has_flaws = False
for redis in [terms["redis"]] if terms["redis"] else ["one", "cluster"]:
    folder = Path(tempfile.mkdtemp(prefix=f"tailrace-chaos-{redis}-"))
    print(f"The processes log to {folder}", flush=True)
    with Sandbox(folder, **terms | {"redis": redis}) as sandbox:
        report = sandbox.report()
    print(json.dumps(report, indent=2), flush=True)
    has_flaws |= bool(report["flaws"])
sys.exit(has_flaws)
