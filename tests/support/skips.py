"""With TEST_NO_SKIPS=1, a test that lacks a program or a package fails in place of skipping."""

import os
import re

import pytest

_CANNOT_BE_INSTALLED = re.compile(r"GPU|x86|TEST_LARGE_MODELS|privilege")


def _judge(report):
    if os.environ.get("TEST_NO_SKIPS") and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not _CANNOT_BE_INSTALLED.search(reason):
            report.outcome = "failed"
            report.longrepr = f"{reason}. TEST_NO_SKIPS forbids that; install it in .ci/run."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _judge((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _judge((yield))
