"""Checks a card, goes on past failures, and writes a report.

With no command, it runs the GPU tests and serves real weights. The others need no weights and no
network, and end within --minutes:

  tests     the GPU tests, and served tokens against transformers'
  bench     each target of speed, a profile of the steps behind it, and the host tier's copies
  tune      each choice of kernel and tile, side by side
  rehearse  those three at toy sizes, with no card
"""

import argparse
import shlex
import signal
import sys
from pathlib import Path

from tests.support.card import checks, targets, tuning
from tests.support.card.report import Report
from tests.support.card.runner import Runner

# The smaller ones have 9 and 15 heads, which two cards cannot share.
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MINUTES = 7.5  # Stopping what still runs then takes a few seconds more.


def real_weights(runner, options):
    checks.run_tests(runner, shlex.split(options.tests))
    usual = ["", "--quantize int8", "--quantize int4"]
    for flags in options.serve or usual + ["--tensor-parallel-size 2"] * (runner.cards > 1):
        checks.serve_real_weights(runner, options.model, flags, shlex.split(options.bench))


def tests(runner, options):
    with checks.compiling(runner, "tests"):
        comparing = runner.submit(checks.compare_with_transformers, runner, options.serve)
        checks.run_tests(runner, shlex.split(options.tests), comparing)
        comparing.result()


def bench(runner, options):
    with checks.compiling(runner, "bench"):
        targets.measure_all(runner, options.only)


def tune(runner, options):
    with checks.compiling(runner, "tune") as compiled:
        checks.tune(runner, options.only or tuning.areas(), compiled)


OFFLINE = {command.__name__: command for command in (tests, bench, tune)}


def main(arguments=None):
    parser = argparse.ArgumentParser(
        prog="./run.sh, or make test-gpu ARGS=...",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("command", nargs="?", choices=[*OFFLINE, "rehearse"])
    add("--model", default=MODEL, help="to serve, with no command (default: %(default)s)")
    add("--serve", action="append", metavar="=FLAGS", help="of a server to check; repeatable")
    add("--bench", default="", metavar="=FLAGS", help="of `tailrace bench`, with no command")
    add("--tests", default="-m cuda", metavar="=FLAGS", help="of pytest; empty runs no test")
    add("--only", action="append", metavar="NAME", help="a part of bench, or an area of tune")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="cpu takes toy sizes")
    add("--minutes", type=float, help=f"for each command (default on a card: {MINUTES})")
    add("--out", type=Path, default=Path(), metavar="FOLDER", help="for gpu-COMMAND.md")
    add("--report", type=Path, metavar="FILE", help="in its place (default: gpu-report.md)")
    options = parser.parse_args(arguments)
    known = {"bench": targets.NAMES, "tune": tuning.areas()}.get(options.command, [])
    if unknown := set(options.only or []) - set(known):
        parser.error(f"--only takes {', '.join(known) or 'nothing here'}, not {min(unknown)}")

    names = [options.command or "report"]
    if options.command == "rehearse":
        if options.report:
            parser.error("rehearse writes three reports; give --out in place of --report")
        names, options.device = list(OFFLINE), "cpu"
    if options.minutes is None:
        options.minutes = MINUTES if options.command and options.device == "cuda" else 6 * 60
    outcomes = []
    for name in names:
        path = options.report or options.out / f"gpu-{name}.md"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            report = Report(path)
        except OSError as error:
            parser.error(f"cannot write {path} ({error.strerror}); choose another place")
        outcomes.append(_run(OFFLINE.get(name, real_weights), report, options))
        if outcomes[-1] == "interrupted":
            break
    return int(set(outcomes) != {"all passed"})


def _run(command, report, options):
    outcome = "interrupted"
    try:
        with Runner(report, options.device, options.minutes * 60) as runner:
            if checks.describe_machine(runner):
                with runner.going_on(command.__name__):
                    command(runner, options)
        outcome = f"{report.failures} failed" if report.failures else "all passed"
    except KeyboardInterrupt:
        pass
    finally:
        report.save(f"{outcome}, on {options.device}")
        print(f"\n{outcome.capitalize()}. Please read {report.path}, and send it to us.")
    return outcome


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
