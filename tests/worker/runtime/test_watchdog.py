from types import SimpleNamespace

import pytest

from tailrace.worker.runtime import loop as watchdog


@pytest.mark.parametrize(("tokens", "patience"), [(1, 170), (8192, 900)])
def test_a_first_step_that_hangs_is_noticed_however_large(monkeypatch, tokens, patience):
    clock, engine = SimpleNamespace(monotonic=lambda: 0), SimpleNamespace(has_waited=True)
    monkeypatch.setattr(watchdog, "time", clock)
    dog = watchdog.Watchdog(engine)
    with dog:
        engine.step_tokens = tokens
        clock.monotonic = lambda: patience
        assert not dog.overrun
        clock.monotonic = lambda: patience + 1
        assert dog.overrun == 1
