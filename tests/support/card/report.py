"""The report's file. It leaves out whatever names or authorises the person who made it."""

import os
import re
import socket
import threading
from pathlib import Path

ROOT = Path(__file__).parents[3]

_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 6  # Shorter values are switches, such as `false`.
_PATTERNS = {
    r"\bhf_[A-Za-z0-9]{20,}": "<secret>",
    r"(?<=://)[^/\s]+@": "<secret>@",
    r"(https?://[^\s?]+\?)\S+": r"\1<secret>",  # Downloads are signed.
    r"\bGPU-[0-9a-f-]{36}": "<card>",
    r"\x1b\[[0-9;]*m": "",
}


def redact(text):
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    parts = [part for secret in secrets for part in (secret, *re.split(r"[,\s]", secret))]
    for secret in sorted(parts, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "<secret>")
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    names = {ROOT: "<checkout>", Path.home(): "~", socket.gethostname(): "<host>"}
    users = [Path.home().name, os.environ.get("USER"), os.environ.get("LOGNAME")]
    for name, replacement in (names | dict.fromkeys(filter(None, users), "<user>")).items():
        if name != Path("/"):
            text = re.sub(rf"(?<!\w){re.escape(str(name))}(?!\w)", replacement, text)
    return text


def abridged(text, lines):
    """So many lines of each end: a log's start says what was loaded, and its end what broke."""
    found = [line[:400] for line in redact(text).strip().splitlines()]
    if (omitted := len(found) - 2 * lines) > 0:
        found[lines:-lines] = [f"[{omitted} lines left out]"]
    return "\n".join(found)


class Report:
    """Saved after every check, so that a machine that freezes loses only the last."""

    def __init__(self, path):
        self.path = path
        self.failures = 0
        self._verdicts, self._sections = [], []
        self._lock = threading.Lock()
        self.save("unfinished")

    def add(self, title, text, passed=None, note="", success="passed"):
        """A section with no verdict only describes."""
        with self._lock:
            if passed is not None:
                self.failures += not passed
                success = "skipped" if re.match(r"\d+ skipped", note) else success
                verdict = f"- {success if passed else 'FAILED'}: {title}. {note}".strip()
                self._verdicts.append(verdict)
                print(verdict, flush=True)
            if text:
                self._sections.append(f"## {title}\n\n````\n{text.strip()}\n````")
            self.save("unfinished")

    def save(self, outcome):
        parts = [f"# Tailrace GPU report, format 1: {outcome}", "\n".join(self._verdicts)]
        self.path.write_text(redact("\n\n".join(parts + self._sections)) + "\n", encoding="utf-8")
