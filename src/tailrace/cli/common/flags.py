"""Every flag. A command takes those whose field its settings have, with that field's default."""

from __future__ import annotations

from dataclasses import dataclass

from tailrace.cli.common.values import (
    CELL,
    COUNT,
    DEVICE,
    FILE,
    HOST,
    HOST_NAME,
    IMAGE_HOST,
    JSON_OBJECT,
    KEY,
    NAME,
    ORIGIN,
    PATH,
    PORT,
    SAMPLING,
    SIZE,
    SWITCH,
    TOKENS,
    URL,
    FlagType,
    one_of,
    seconds,
)


@dataclass(frozen=True)
class Flag:
    name: str
    kind: FlagType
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
QUANTIZE = one_of("int8", "int4")
KV_DTYPE = one_of("auto", "int8")
KERNELS = one_of("auto", "reference", "native", "flashinfer")
LEVEL = one_of("debug", "info", "warning", "error")

FLAGS = (
    Flag("model", NAME, "A model's name on the Hugging Face hub, or its folder."),
    Flag("revision", NAME, "The model's branch, tag or commit on the hub."),
    Flag("hf-overrides", JSON_OBJECT, "Values that replace those in the model's config.json."),
    Flag("trust-remote-code", SWITCH, "Let a model with no native file run code of its own."),
    Flag("language-model-only", SWITCH, "Leave a model's vision encoder out, and refuse images."),
    Flag("served-name", NAME, "A name that requests use in place of --model.", repeatable=True),
    Flag("chat-template", FILE, "A Jinja chat template that replaces the model's."),
    Flag("dialect", NAME, "The syntax of reasoning and tool calls. Unset, the template's."),
    Flag("default-template-kwargs", JSON_OBJECT, "Template keywords that a request may replace."),
    Flag("default-sampling", SAMPLING, "Sampling defaults that replace the model's."),
    Flag("thinking-budget", TOKENS, "Most tokens of reasoning, unless a request sets its own."),
    Flag("max-output-tokens", COUNT, "Most tokens in a choice, whatever a request asks for."),
    Flag("device", DEVICE, "Where the model runs; auto takes a GPU if there is one."),
    Flag("tensor-parallel-size", COUNT, "How many GPUs, or CPU processes, share the model."),
    Flag("dtype", DTYPE, "The number format of the weights and the KV cache."),
    Flag("quantize", QUANTIZE, "Round the weights to 8 or 4 bits as they are loaded."),
    Flag("kernels", KERNELS, "The back end; auto is native on a CPU and flashinfer on a GPU."),
    Flag("threads", COUNT, "CPU threads for the model. Unset, it follows the machine."),
    Flag("max-model-len", COUNT, "Most tokens in a prompt and its answer. Unset, the model's."),
    Flag("kv-cache-size", SIZE, "Memory for the KV cache. Unset, it follows memory and context."),
    Flag("kv-cache-dtype", KV_DTYPE, "The KV cache's number format; auto follows --dtype."),
    Flag("expert-cache", SIZE, "Memory for experts; others are read on demand. Unset, all stay."),
    Flag("max-sequences", COUNT, "Most choices that run at once. Unset, it follows the device."),
    Flag("max-step-tokens", COUNT, "Most tokens in an engine step. Unset, it follows the device."),
    Flag("stream-interval", seconds(at_least=0), "Time in which short steps send output as one."),
    Flag("speculate", one_of("off", "ngram"), "With ngram, draft tokens from the text so far."),
    Flag("draft-model", NAME, "A smaller model that drafts tokens: its hub name, or its folder."),
    Flag("lease", seconds(at_least=0.1), "How long a silent worker keeps its claim on a job."),
    Flag("health-file", PATH, "A file that the worker keeps touching once it is ready."),
    Flag("host", HOST, "The address to listen on."),
    Flag("port", PORT, "The port to listen on."),
    Flag("api-key", KEY, "A key that clients must present.", repeatable=True, secret=True),
    Flag("no-auth", SWITCH, "Serve beyond loopback, and under any name, with no API key."),
    Flag("allowed-host", HOST_NAME, "A name to answer to with no API key.", repeatable=True),
    Flag("published-host", HOST, "The address at which a container's port is published."),
    Flag("expect-model", NAME, "A model to queue for before it has a worker.", repeatable=True),
    Flag("default-model", NAME, "The model that serves requests for unknown names."),
    Flag("store-expiry", seconds(at_least=1), "How long a stored response is kept."),
    Flag("queue-timeout", seconds(at_least=0.1), "How long a request may wait for a worker."),
    Flag("max-queued-jobs", COUNT, "Most unfinished requests for a model; more get 429."),
    Flag("max-queued-size", SIZE, "Most bytes of unfinished requests for a model; more get 429."),
    Flag("key-concurrency", COUNT, "Most unfinished requests for each API key. Unset, no limit."),
    Flag("key-rate", COUNT, "Most requests a minute for each API key. Unset, no limit."),
    Flag("job-retention", seconds(at_least=1), "How long a request's log stays after its end."),
    Flag("stream-retention", seconds(at_least=1), "How long an ended stream can still be resumed."),
    Flag("gateway-lease", seconds(at_least=1), "How long a silent gateway's requests go on."),
    Flag("send-timeout", seconds(at_least=1), "How long a client may leave its reply unread."),
    Flag("cors-origin", ORIGIN, "An origin whose pages may call the gateway.", repeatable=True),
    Flag("max-body-size", SIZE, "The largest request body."),
    Flag("picture-host", IMAGE_HOST, "A host that images may come from.", repeatable=True),
    Flag("picture-timeout", seconds(at_least=0.1), "How long a request's images get to arrive."),
    Flag("max-file-size", SIZE, "The largest file that can be uploaded."),
    Flag("max-batch-lines", COUNT, "Most lines in a batch that is made of an uploaded file."),
    Flag("file-quota", SIZE, "Room in Redis for all files, and for the batches that run on them."),
    Flag("file-expiry", seconds(at_least=1), "How long a file or an ended batch is kept."),
    Flag("result-expiry", seconds(at_least=1), "How long an ended inbox batch keeps its results."),
    Flag("batch-model-wait", seconds(at_least=0), "How long batch lines await an unknown model."),
    Flag("redis-url", URL, "The Redis that gateways and workers share.", secret=True),
    Flag("cell", CELL, "Keeps this deployment's keys apart from others in the same Redis."),
    Flag("data-dir", PATH, "The folder of the private Redis, which runs if --redis-url is unset."),
    Flag("grace-period", seconds(at_least=0), "How long running requests get after SIGTERM."),
    Flag("log-level", LEVEL, "The least severe log lines to write."),
    Flag("log-prompts", SWITCH, "Let logs hold prompts, outputs and every exception's message."),
)
