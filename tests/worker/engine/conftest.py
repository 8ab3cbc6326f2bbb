from unittest.mock import Mock

import pytest


@pytest.fixture(autouse=True)
def no_tracebacks(monkeypatch):
    """Rendering one for each step that a test breaks would take most of these tests' time."""
    monkeypatch.setattr("tailrace.worker.engine.recovery.log", Mock())
