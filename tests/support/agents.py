"""Real coding agents against a scripted model, set up as docs/clients.md says."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.models import download
from tests.support.processes import TAILRACE, Process, clean_env, free_port
from tests.support.scripted import scripted_checkpoint
from tests.worker.scripts import HERMES, hermes_call

_PAGE = Path(__file__).parents[2] / "docs/clients.md"
_MERGES = 24_000  # Of SmolLM2's, so that a prompt has about as many tokens as for a real model.


def documented(heading, language):
    """The first block of code in this language under a heading."""
    section = re.split(rf"^#+ {heading}\n", _PAGE.read_text(), flags=re.MULTILINE)[1]
    return re.search(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[1]


def calls(*named):
    """What the model writes to call each `(name, arguments)`."""
    return "\n".join(hermes_call(name, arguments) for name, arguments in named)


class AgentServer(Process):
    """The page's `tailrace serve`, with a text-only model that recites `scripts`, on a free port.

    The agent works in `project`, and its home is `home`. Each of `whole` is one token: a grammar
    forces text in the tokenizer's spelling, and the model goes on only if that is its own.
    """

    def __init__(self, folder, scripts, whole=()):
        self.port = free_port()
        self.home, self.project, self._programs = (folder / x for x in ("home", "project", "bin"))
        for made in (self.home, self.project, self._programs):
            made.mkdir(exist_ok=True)
        merges = json.loads((download() / "tokenizer.json").read_text())["model"]["merges"]
        merges = [tuple(pair.split(" ")) for pair in merges[:_MERGES]]
        dialect = HERMES | {"added": [*HERMES["added"], *whole]}
        model = scripted_checkpoint(
            folder / "model", scripts, **dialect, merges=merges, context=2**18
        )
        _, *arguments = shlex.split(documented("Connecting clients", "sh"))
        arguments[arguments.index("--model") + 1] = model
        settings = clean_env(
            TAILRACE_PORT=str(self.port),
            TAILRACE_DATA_DIR=str(folder / "data"),
            TAILRACE_THREADS="1",
            TAILRACE_MAX_OUTPUT_TOKENS="8192",  # In case the model loses its place in a script.
            TAILRACE_LOG_PROMPTS="true",
        )
        super().__init__([*TAILRACE, *arguments], folder / "serve.log", cwd=folder, env=settings)

    def __enter__(self):
        try:
            self.wait_until(lambda: "\ncurl " in self.output, timeout=300)
        except BaseException:
            self.kill()
            raise
        return self

    def documented(self, heading, language):
        """As on the page, but for this server's port."""
        return documented(heading, language).replace("127.0.0.1:8000", f"127.0.0.1:{self.port}")

    def run(self, program, script, *arguments, **variables):
        """Run a shell script, with `arguments` added to its last command and `program` on its PATH.

        It inherits no variable, and its proxy refuses all that is not meant for this server.
        """
        link = self._programs / program.name
        if not link.exists():
            link.symlink_to(program)
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
            proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1"}
            env = {
                "HOME": str(self.home),
                "TMPDIR": str(self.home),
                "PATH": f"{self._programs}:{os.defpath}",
                "DO_NOT_TRACK": "1",
                **proxies,
                **{name.upper(): value for name, value in proxies.items()},
                **variables,
            }
            command = ["bash", "-ec", f'{script.rstrip()} "$@"', program.name, *arguments]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            with subprocess.Popen(
                command,
                env=env,
                cwd=self.project,
                stdin=subprocess.DEVNULL,
                process_group=0,
                **pipes,
            ) as agent:
                try:
                    out, err = agent.communicate(timeout=400)
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(agent.pid, signal.SIGKILL)
        return subprocess.CompletedProcess(command, agent.returncode, out, err)

    def logged(self, field):
        """The lines of the server's log that have this field, such as `prompts` or `status`."""
        lines = (json.loads(line) for line in self.output.splitlines() if line.startswith('{"'))
        return [line for line in lines if field in line]
