"""What libraries and crashes write becomes JSON, without the text that an exception quotes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tailrace
from tailrace.logs import HARMLESS_MODULES

PROGRAM = """
import asyncio, logging, sys, threading, warnings
from tailrace.logs import capture_output, configure_logging

def fail(text=sys.argv[1]):
    try:
        int(text)
    except ValueError as error:
        raise KeyError(text) from error

async def careless():
    asyncio.get_running_loop().call_soon(fail, sys.argv[1])
    await asyncio.sleep(0)

def talk(name):
    logger = logging.getLogger(name)
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False
    return logger

early = talk("early")
configure_logging(log_prompts=sys.argv[2] == "True")
with capture_output():
    early.warning("one\\ntwo")
    talk("late").error("%d apples", 3)
    warnings.warn("old", FutureWarning)
    print("printed")
    sys.stderr.writelines(["\\r 0%", "\\r50%\\x1b[A", "\\r100%", "\\n"])
    asyncio.run(careless())
    (thread := threading.Thread(target=fail)).start()
    thread.join()
    try:
        open("/no/such/file")
    except OSError:
        early.exception("harmless")
    fail()
"""


@pytest.mark.parametrize("log_prompts", [False, True])
def test_every_line_is_json_and_quotes_text_only_if_asked(log_prompts):
    command = [sys.executable, "-c", PROGRAM, "xyzzy", str(log_prompts)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    lines = [json.loads(line) for line in ended.stderr.splitlines()]

    assert (ended.returncode, ended.stdout) == (1, "")
    assert [(line["level"], line.get("logger"), line["event"]) for line in lines] == [
        ("warning", "early", "one\ntwo"),
        ("error", "late", "3 apples"),
        ("warning", "FutureWarning", "old"),
        ("info", "output", "printed"),
        ("info", "output", "100%"),
        ("error", "asyncio", "Exception in callback fail"),
        ("error", None, "a thread failed"),
        ("error", "early", "harmless"),
        ("critical", None, "the process cannot go on"),
    ]
    assert ("xyzzy" in ended.stderr) == log_prompts
    assert "/no/such/file" in lines[-2]["exception"]
    assert all(part in lines[-1]["exception"] for part in ("ValueError", "KeyError", "in fail"))


@pytest.mark.parametrize("name", [name for name in HARMLESS_MODULES if name.startswith("tailrace")])
def test_each_module_whose_errors_may_be_quoted_exists(name):
    path = Path(tailrace.__file__).parent.joinpath(*name.split(".")[1:])
    assert name.endswith(".")  # Or it would also match its neighbours.
    assert path.is_dir() or path.with_suffix(".py").is_file()


@pytest.mark.parametrize(
    ("module", "is_quoted"),
    [
        ("tailrace.worker.engine.runner", True),
        ("tailrace.worker.models.loader", True),
        ("tailrace.worker.engine.sampling", False),
        ("tailrace.worker.jobs.prepare", False),
        ("tailrace.worker.text.templates.renderer", False),
        ("tailrace.worker.vision.images", False),
        ("tailrace.gateway.app", False),
    ],
)
def test_an_error_is_quoted_only_from_code_that_sees_no_text(module, is_quoted):
    program = f"""
import sys
from tailrace.logs import capture_output, configure_logging
configure_logging()
with capture_output():
    exec("raise ValueError(text)", {{"__name__": {module!r}, "text": sys.argv[1]}})
"""
    ended = subprocess.run([sys.executable, "-c", program, "xyzzy"], capture_output=True, text=True)
    assert "ValueError" in ended.stderr
    assert ("xyzzy" in ended.stderr) == is_quoted
