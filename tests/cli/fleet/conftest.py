import pytest
from click.testing import CliRunner

from tailrace.cli.main import main
from tests.protocol.support import Hands


@pytest.fixture
def operate(redis_server, cell):
    """Runs a command in this process, against the test's cell."""

    def operate(*words):
        where = ["--redis-url", redis_server.url, "--cell", cell]
        return CliRunner().invoke(
            main, [*words, *where], env={"COLUMNS": "80"}, catch_exceptions=False
        )

    return operate


@pytest.fixture
def hands(redis_server, cell):
    return lambda **options: Hands(redis_server.url, cell, **{"lease": 60} | options)
