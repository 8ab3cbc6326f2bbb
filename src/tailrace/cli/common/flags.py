"""The table of flags, and the types of value that they take.

A command has the flags whose fields its settings have, each with that field's default.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tailrace.gateway.settings import parse_size, show_size

# As in a request.
SAMPLING_RANGES = {
    "temperature": (0, 2),
    "top_k": (0, 2**31 - 1),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}
NO_DISK_CACHE = "--disk-cache-size: Name the folder with --disk-cache, or leave its size out"


@dataclass(frozen=True)
class FlagType:
    """A type of value. `parse` raises ValueError for bad text, and `show` is its inverse."""

    metavar: str
    expected: str
    parse: Callable[[str], Any]
    show: Callable[[Any], str] = str

    @property
    def choices(self) -> list[str]:
        """The words that a metavar such as `[auto|cpu|cuda:N]` offers, without its patterns."""
        listed = self.metavar[1:-1].split("|") if self.metavar.startswith("[") else []
        return [word for word in listed if word.islower()]


def matching(metavar: str, expected: str, pattern: str) -> FlagType:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(text)
        return text

    return FlagType(metavar, expected, parse)


def one_of(*choices: str) -> FlagType:
    pattern = "|".join(choices)
    return matching(f"[{pattern}]", f"one of {', '.join(choices)}", pattern)


def _within(parse: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def checked(text: str) -> float:
        value = parse(text)
        if not low <= value <= high:
            raise ValueError(text)
        return value

    return checked


def seconds(*, at_least: float) -> FlagType:
    # Redis takes expiry times as integers, so "forever" needs a finite value.
    longest = 10**8
    expected = f"a number of seconds from {at_least:g} to {longest:,}"
    return FlagType("SECONDS", expected, _within(float, at_least, longest), "{:.12g}".format)


def _parse_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError(text)
    return value


def _parse_sampling(text: str) -> dict[str, Any]:
    values = _parse_object(text)
    for name, value in values.items():
        types = (int,) if name == "top_k" else (int, float)
        low, high = SAMPLING_RANGES.get(name, (math.inf, -math.inf))
        if type(value) not in types or not low <= value <= high:
            raise ValueError(text)
    return values


def _parse_switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "1")


def _parse_authority(text: str) -> str:
    found = re.fullmatch(r"(?:[A-Za-z0-9_.-]+|\[([0-9A-Fa-f:.]+)\])(?::([0-9]+))?", text)
    if not found or not 0 < int(found[2] or 80) < 2**16:
        raise ValueError(text)
    if found[1]:
        ipaddress.IPv6Address(found[1])
    return text


def _parse_size_or_share(text: str) -> int | float:
    if text.endswith("%"):
        return _within(float, 0.01, 100)(text[:-1]) / 100
    return _within(parse_size, 1, math.inf)(text)


def _show_size_or_share(value: int | float) -> str:
    return show_size(value) if isinstance(value, int) else f"{100 * value:.12g}%"


def _parse_path(text: str) -> Path:
    if not text:
        raise ValueError(text)
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError as error:  # There is no such home folder.
        raise ValueError(text) from error


def _parse_folder(text: str) -> Path:
    path = _parse_path(text)
    with contextlib.suppress(OSError):  # The worker says why it cannot reach a folder.
        if path.is_file():
            raise ValueError(text)
    return path


NAME = matching("NAME", "a name", r"\S.*")
ADAPTER = matching("NAME=SOURCE", "NAME=SOURCE", r"[^\s=][^=]*=.+")
HOST = matching("HOST", "an address or a host name", r"\S+")
HOST_NAME = matching(
    "HOST",
    "a name such as llm.example, with no scheme or port",
    r"[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\]",
)
URL = matching("URL", "a URL such as redis://HOST:6379 or unix:///PATH", r"[a-z+]+://.+")
# A key travels in an HTTP header, and in a comma-separated variable.
KEY = matching("KEY", "printable ASCII with no space or comma", r"[!-+\--~]+")
# A cell sits between the braces of a hash tag, and inside patterns for SCAN and ACLs.
CELL = matching("NAME", "1 to 64 letters, digits, '_', '.' or '-'", r"[A-Za-z0-9_.-]{1,64}")
DEVICE = matching("[auto|cpu|cuda|cuda:N]", "auto, cpu, cuda or cuda:N", r"auto|cpu|cuda(:[0-9]+)?")
# As a browser sends it, which is with no path.
ORIGIN = matching(
    "ORIGIN", "an origin such as https://app.example, or *", r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+"
)
IMAGE_HOST = FlagType(
    "HOST[:PORT]", "a host such as images.example or 10.0.0.7:8080", _parse_authority
)
COUNT = FlagType("N", "a whole number, 1 or more", _within(int, 1, math.inf))
TOKENS = FlagType("N", "a number of tokens, 0 or more", _within(int, 0, 2**31 - 1))
INDEX = FlagType("N", "a whole number, 0 or more", _within(int, 0, math.inf))
PROCESSES = FlagType("N", "a whole number from 1 to 256", _within(int, 1, 256))
PORT = FlagType("PORT", "a port from 1 to 65535", _within(int, 1, 65535))
SIZE = FlagType("SIZE", "a size such as 4GiB or 500MB", _within(parse_size, 1, math.inf), show_size)
SIZE_OR_ZERO = FlagType("SIZE", "a size such as 4GiB or 500MB, or 0", parse_size, show_size)
# A folder's own structure takes 260 KiB, which must stay a small part of it.
FOLDER_SIZE = FlagType(
    "SIZE", "a size of 8MiB or more", _within(parse_size, 8 * 2**20, math.inf), show_size
)
SIZE_OR_SHARE = FlagType(
    "SIZE|N%",
    "a size such as 20GiB, or a share such as 40%",
    _parse_size_or_share,
    _show_size_or_share,
)
JSON_OBJECT = FlagType("JSON", "a JSON object", _parse_object, json.dumps)
SAMPLING = FlagType(
    "JSON",
    f"a JSON object that sets any of {', '.join(SAMPLING_RANGES)} as a request could",
    _parse_sampling,
    json.dumps,
)
SWITCH = FlagType("[true|false]", "true or false", _parse_switch, json.dumps)
PATH = FlagType("PATH", "a path", _parse_path)
FOLDER = FlagType("DIR", "the path of a folder", _parse_folder)
FILE = FlagType("FILE", "a file's path", _parse_path)


@dataclass(frozen=True)
class Flag:
    """A flag that fills a field of the settings, and has a variable of the same name."""

    name: str
    type: FlagType
    help: str
    repeatable: bool = False  # Fills a tuple, whose field is named in the plural.
    secret: bool = False  # Kept out of error messages and of child processes' arguments.

    @property
    def field(self) -> str:
        return self.name.replace("-", "_") + ("s" if self.repeatable else "")

    @property
    def variable(self) -> str:
        return "TAILRACE_" + self.name.replace("-", "_").upper()


DTYPE = one_of("auto", "bfloat16", "float16", "float32")
QUANTIZE = one_of("fp8", "int8", "int4")
KV_DTYPE = one_of("auto", "int8", "fp8")
KERNELS = one_of("auto", "reference", "native", "flashinfer")
LEVEL = one_of("debug", "info", "warning", "error")

_MODEL = (
    Flag("model", NAME, "A model's name on the Hugging Face hub, or its folder."),
    Flag("revision", NAME, "The model's branch, tag or commit on the hub."),
    Flag("hf-overrides", JSON_OBJECT, "Values that replace those in the model's config.json."),
    Flag("trust-remote-code", SWITCH, "Let a model with no native file run code of its own."),
    Flag(
        "model-impl",
        one_of("auto", "transformers"),
        "With transformers, use that library's model code even for a native family.",
    ),
    Flag("language-model-only", SWITCH, "Leave a model's vision encoder out, and refuse images."),
    Flag("served-name", NAME, "A name that requests use in place of --model.", repeatable=True),
)
_ADAPTERS = (
    Flag(
        "lora",
        ADAPTER,
        "A PEFT adapter to serve as NAME, from a folder or the hub.",
        repeatable=True,
    ),
    Flag("lora-dir", PATH, "A folder of PEFT adapters, each served under its subfolder's name."),
    Flag("max-loras", COUNT, "Most adapters in memory; others are loaded on demand."),
    Flag(
        "max-lora-rank",
        COUNT,
        "The highest rank allowed. Unset, that of --lora, and at least 64 with --lora-dir.",
    ),
)
_ANSWERS = (
    Flag("chat-template", FILE, "A Jinja chat template that replaces the model's."),
    Flag("dialect", NAME, "The syntax of reasoning and tool calls. Unset, the template's."),
    Flag("default-template-kwargs", JSON_OBJECT, "Template keywords that a request may replace."),
    Flag("default-sampling", SAMPLING, "Sampling defaults that replace the model's."),
    Flag("thinking-budget", TOKENS, "Most tokens of reasoning, unless a request sets its own."),
    Flag("max-output-tokens", COUNT, "Most tokens in a choice, whatever a request asks for."),
)
_HARDWARE = (
    Flag("device", DEVICE, "Where the model runs; auto takes a GPU if there is one."),
    Flag("tensor-parallel-size", COUNT, "How many GPUs, or CPU processes, share the model."),
    Flag("dtype", DTYPE, "The number format of the weights and the KV cache."),
    Flag("quantize", QUANTIZE, "Round the weights to 8 or 4 bits as they are loaded."),
    Flag("kernels", KERNELS, "The back end; auto is native on a CPU and flashinfer on a GPU."),
    Flag("threads", COUNT, "CPU threads for the model. Unset, it follows the machine."),
    Flag(
        "device-memory",
        SIZE_OR_SHARE,
        "Most memory to take of each device, weights included. The models of a `serve` share it.",
    ),
    Flag(
        "max-model-len",
        COUNT,
        "Most tokens in a prompt and its answer. Unset, the model's, or what the KV cache holds.",
    ),
    Flag("kv-cache-size", SIZE, "Memory for the KV cache. Unset, it follows memory and context."),
    Flag(
        "kv-cache-dtype",
        KV_DTYPE,
        "The KV cache's number format: auto follows --dtype, int8 is for CPUs, and fp8 for GPUs.",
    ),
    Flag("expert-cache", SIZE, "Memory for experts; others are read on demand. Unset, all stay."),
    Flag("max-sequences", COUNT, "Most choices that run at once. Unset, it follows the device."),
    Flag("max-step-tokens", COUNT, "Most tokens in an engine step. Unset, it follows the device."),
    Flag("stream-interval", seconds(at_least=0), "Time in which short steps send output as one."),
    Flag("speculate", one_of("off", "ngram"), "With ngram, draft tokens from the text so far."),
    Flag("draft-model", NAME, "A smaller model that drafts tokens: its hub name, or its folder."),
)
_TIERS = (
    Flag(
        "host-cache-size",
        SIZE_OR_ZERO,
        "Host memory for blocks that leave the KV cache, for all ranks together. Unset, a share "
        "of what is free with a GPU, and 0 on a CPU.",
    ),
    Flag("disk-cache", FOLDER, "A folder that keeps KV blocks across restarts, for any worker."),
    Flag("disk-cache-size", FOLDER_SIZE, "The most that the folder holds, for all its workers."),
)
_NODES = (
    Flag("nnodes", COUNT, "How many machines the --tensor-parallel-size is divided among."),
    Flag("node-rank", INDEX, "Which of those machines this is. Node 0 takes the jobs."),
    Flag("master-addr", HOST, "The address of node 0, on the network that the nodes are to use."),
    Flag("master-port", PORT, "The port at which node 0 waits for the others."),
    Flag("node-secret", KEY, "32 or more random characters, the same on each node.", secret=True),
    Flag("headless", SWITCH, "Run no gateway and no Redis, as every node but 0 does anyway."),
)
_WORKER = (
    Flag("lease", seconds(at_least=0.1), "How long a silent worker keeps its claim on a job."),
    Flag("health-file", PATH, "A file that the worker keeps touching once it is ready."),
)
_ADDRESS = (
    Flag("host", HOST, "The address to listen on."),
    Flag("port", PORT, "The port to listen on."),
    Flag("processes", PROCESSES, "Gateway processes that share the port. Each can use one core."),
    Flag("api-key", KEY, "A key that clients must present.", repeatable=True, secret=True),
    Flag("key-file", FILE, "A TOML file of named keys, with roles and limits. Edits apply live."),
    Flag("ssl-certfile", FILE, "A PEM certificate and its chain, with which to serve HTTPS."),
    Flag("ssl-keyfile", FILE, "The certificate's PEM private key, if it is in a file of its own."),
    Flag("no-auth", SWITCH, "Serve beyond loopback, and under any name, with no API key."),
    Flag("allowed-host", HOST_NAME, "A name to answer to with no API key.", repeatable=True),
    Flag("published-host", HOST, "The address at which a container's port is published."),
)
_REQUESTS = (
    Flag("expect-model", NAME, "A model to queue for before it has a worker.", repeatable=True),
    Flag("default-model", NAME, "The model that serves its task's requests for unknown names."),
    Flag("store-expiry", seconds(at_least=1), "How long a stored response is kept."),
    Flag("queue-timeout", seconds(at_least=0.1), "How long a request may wait for a worker."),
    Flag("max-queued-jobs", COUNT, "Most unfinished requests for a model; more get 429."),
    Flag("max-queued-size", SIZE, "Most bytes of unfinished requests for a model; more get 429."),
    Flag("key-concurrency", COUNT, "Most unfinished requests for each API key. Unset, no limit."),
    Flag("key-rate", COUNT, "Most requests a minute for each API key. Unset, no limit."),
    Flag("job-retention", seconds(at_least=1), "How long a request's log stays after its end."),
    Flag("stream-retention", seconds(at_least=1), "How long an ended stream can still be resumed."),
    Flag("gateway-lease", seconds(at_least=1), "How long a silent gateway's requests go on."),
    Flag("send-timeout", seconds(at_least=1), "How long a client may stall, sending or reading."),
    Flag("cors-origin", ORIGIN, "An origin whose pages may call the gateway.", repeatable=True),
    Flag("max-body-size", SIZE, "The largest request body."),
    Flag("picture-host", IMAGE_HOST, "A host that images may come from.", repeatable=True),
    Flag("picture-timeout", seconds(at_least=0.1), "How long a request's images get to arrive."),
)
_FILES = (
    Flag("max-file-size", SIZE, "The largest file that can be uploaded."),
    Flag("max-batch-lines", COUNT, "Most lines in a batch that is made of an uploaded file."),
    Flag("file-quota", SIZE, "Room in Redis for all files, and for the batches that run on them."),
    Flag("file-expiry", seconds(at_least=1), "How long a file or an ended batch is kept."),
    Flag("result-expiry", seconds(at_least=1), "How long an ended inbox batch keeps its results."),
    Flag("batch-model-wait", seconds(at_least=0), "How long batch lines await an unknown model."),
)
_DEPLOYMENT = (
    Flag("redis-url", URL, "The Redis that gateways and workers share.", secret=True),
    Flag("cell", CELL, "Keeps this deployment's keys apart from others in the same Redis."),
    Flag("data-dir", PATH, "The folder of the private Redis, which runs if --redis-url is unset."),
    Flag("redis-memory", SIZE, "Most memory for the private Redis; more work gets 429."),
    Flag("grace-period", seconds(at_least=0), "How long running requests get after SIGTERM."),
    Flag("log-level", LEVEL, "The least severe log lines to write."),
    Flag("log-prompts", SWITCH, "Let logs hold prompts, outputs and every exception's message."),
)

FLAG_GROUPS = {
    "Model": _MODEL,
    "Adapters": _ADAPTERS,
    "Answers": _ANSWERS,
    "Hardware": _HARDWARE,
    "Cache tiers": _TIERS,
    "Nodes": _NODES,
    "Worker": _WORKER,
    "Address and access": _ADDRESS,
    "Requests": _REQUESTS,
    "Files and batches": _FILES,
    "Deployment": _DEPLOYMENT,
}
FLAGS = tuple(flag for group in FLAG_GROUPS.values() for flag in group)
