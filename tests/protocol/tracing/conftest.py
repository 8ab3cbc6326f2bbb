import pytest


@pytest.fixture
def receiver():
    pytest.importorskip("opentelemetry.sdk")
    from tests.support.otlp import Receiver

    with Receiver() as receiver:
        yield receiver
