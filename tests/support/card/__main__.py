"""Runs the GPU tests and the benchmark, goes on past failures, and writes one report."""

import argparse
import shlex
import sys
from pathlib import Path

from tests.support.card import checks
from tests.support.card.report import Report

# The smaller ones have 9 and 15 heads, which two cards cannot share.
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=...", description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="to serve (default: %(default)s)")
    add(
        "--serve",
        action="append",
        metavar="=FLAGS",
        help="flags of a server to measure; repeatable (default: none, each --quantize, two cards)",
    )
    add("--bench", default="", metavar="=FLAGS", help="flags of `tailrace bench`")
    add("--tests", default="-m cuda", metavar="=FLAGS", help="of pytest; empty runs no test")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="cpu tries the report itself")
    add("--report", type=Path, default=Path("gpu-report.md"), help="(default: %(default)s)")
    options = parser.parse_args(arguments)
    try:
        report = Report(options.report)
    except OSError as error:
        parser.error(f"cannot write {options.report} ({error.strerror}); choose another --report")

    outcome = "interrupted"
    try:
        _check(report, options)
        outcome = f"{report.failures} failed" if report.failures else "all passed"
    except KeyboardInterrupt:
        pass
    finally:
        report.save(f"{outcome}, on {options.device}")
        print(f"\n{outcome.capitalize()}. Please read {options.report}, and send it to us.")
    return int(outcome != "all passed")


def _check(report, options):
    checks.describe_machine(report)
    cards = checks.count_cards(report) if options.device == "cuda" else 1
    if not cards:
        return
    if options.tests:
        checks.run_tests(report, shlex.split(options.tests))
    usual = ["", "--quantize int8", "--quantize int4"] + ["--tensor-parallel-size 2"] * (cards > 1)
    for flags in options.serve or usual:
        flags = f"--device {options.device} {flags}"
        checks.run_server(report, options.model, flags, shlex.split(options.bench))


if __name__ == "__main__":
    sys.exit(main())
