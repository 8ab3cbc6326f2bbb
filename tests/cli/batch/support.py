"""Running `tailrace batch run` on files in one folder."""

import json
from unittest import mock

from click.testing import CliRunner

from tailrace.cli.common.flags import FLAGS
from tailrace.cli.main import main
from tests.support.processes import TAILRACE, Process


class Files:
    def __init__(self, folder, *where):
        self.folder = folder
        self.source = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.errors = folder / "out.errors.jsonl"
        self.arguments = ["batch", "run", self.source, "-o", self.output, *where]

    def write(self, lines):
        with self.source.open("w") as file:
            for line in lines:
                print(line if isinstance(line, str) else json.dumps(line), file=file)

    def run(self, *arguments, **variables):
        """In this process, which spares the imports."""
        env = {flag.variable: None for flag in FLAGS} | variables
        words = [str(word) for word in (*self.arguments, *arguments)]
        with mock.patch("tailrace.logs.configure_logging"):
            return CliRunner().invoke(main, words, env=env, catch_exceptions=False)

    def start(self, *arguments, **options):
        command = [*TAILRACE, *self.arguments, *arguments]
        return Process(command, self.folder / "run.log", **options)

    def answers(self):
        return _read(self.output)

    def failures(self):
        return _read(self.errors)


def ids(results):
    return sorted(int(result["custom_id"]) for result in results)


def _read(path):
    lines = path.read_text().rpartition("\n")[0].splitlines() if path.exists() else []
    return [json.loads(line) for line in lines]
