"""The flags of `vllm serve`, and what becomes of each. The manual's tables are made from these."""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tailrace.cli.common.flags import SAMPLING_RANGES

# Texts for our flags, by name. None unsets one, and a name in capitals is an environment variable.
Own = dict[str, str | None]
Rule = Callable[[str], Own]


class Takes(enum.Enum):
    """How many values follow a flag."""

    NONE = ""  # Its value is "true", or "false" in its `--no-` form.
    ONE = "="
    MANY = "=..."  # All the words up to the next flag.


class Fate(enum.Enum):
    """What becomes of a flag, unless its rule raises ValueError for the value."""

    KEPT = enum.auto()  # It is read as flags of ours.
    NEEDLESS = enum.auto()  # It changes nothing that a client sees.
    DIFFERS = enum.auto()  # We start, but do not do all that it asks, and so warn.
    REFUSED = enum.auto()


@dataclass(frozen=True)
class VllmFlags:
    """Flags that are treated alike."""

    usage: str  # Their names, between spaces, each followed by what it `Takes`.
    fate: Fate
    advice: str  # For the log, the refusal and the manual.
    rule: Rule = lambda _: {}

    @property
    def names(self) -> dict[str, Takes]:
        parts = (word.partition("=") for word in self.usage.split())
        return {name: Takes(sign + dots) for name, sign, dots in parts}


def count(text: str) -> str:
    """vLLM's `8k` is 8,000, and its `8K` is 8,192. Other text is left for our flag to judge."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", text)):
        return text
    base = 1000 if found[2] else 1024
    return str(int(Fraction(text[:-1]) * base ** (1 + "kmgt".index(text[-1].lower()))))


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _object(text: str) -> dict[str, Any]:
    value: dict[str, Any] = json.loads(text)
    _require(isinstance(value, dict))
    return value


def _to(name: str, convert: Callable[[str], str] = str) -> Rule:
    return lambda text: {name: convert(text)}


def _respelled(name: str, **ours: str) -> Rule:
    return lambda text: {name: ours.get(text, text)}


def _only(*harmless: str) -> Rule:
    def rule(text: str) -> Own:
        _require(text in harmless)
        return {}

    return rule


def _context(text: str) -> Own:
    return {"max-model-len": None if text.lower() in ("auto", "-1") else count(text)}


def _stream_interval(text: str) -> Own:
    _require(not re.fullmatch(r"0*[1-9]\d*", text))
    return {"stream-interval": text}


def _utilization(text: str) -> Own:
    _require(0 < float(text) <= 1)
    return {"device-memory": f"{100 * float(text):.12g}%"}


def _host_cache(text: str) -> Own:
    _require(re.fullmatch(r"\d+\.?\d*|\.\d+", text))
    return {"host-cache-size": str(int(Fraction(text) * 2**30))}


def _kv_cache_dtype(text: str) -> Own:
    _require(text in ("auto", "int8", "fp8", "fp8_e4m3"))
    return {"kv-cache-dtype": text.removesuffix("_e4m3")}


def _chat_template(text: str) -> Own:
    _require("{%" not in text and "{{" not in text)
    return {"chat-template": text}


def _quantization(text: str) -> Own:
    if text == "fp8":
        return {"quantize": "fp8"}
    stored = (
        "awq|gptq|auto.round|compressed.tensors|modelopt|mxfp4|gguf|marlin|moe_wna16|fbgemm|none"
    )
    _require(re.match(stored, text.lower()))
    return {}


def _generation_config(text: str) -> Own:
    _require(text in ("auto", "vllm"))
    unset = dict.fromkeys(("do_sample", *SAMPLING_RANGES))
    return {"hf-overrides": json.dumps({"generation_config": unset})} if text == "vllm" else {}


def _generation_overrides(text: str) -> Own:
    fields = _object(text)
    own: Own = {}
    if "max_new_tokens" in fields:
        own["max-output-tokens"] = str(fields.pop("max_new_tokens"))
    if fields.get("top_k") == -1:
        fields["top_k"] = 0
    return own | ({"default-sampling": json.dumps(fields)} if fields else {})


def _speculation(text: str) -> Own:
    fields = _object(text)
    method, model = fields.get("method"), str(fields.get("model") or "")
    if "ngram" in (method, model):
        return {"speculate": "ngram"}
    _require(model and method in (None, "draft_model") and not re.search("(?i)eagle|medusa", model))
    return {"draft-model": model}


def _adapter(text: str) -> Own:
    if not text.lstrip().startswith("{"):
        return {"lora": text}
    fields = _object(text)
    _require({"name", "path"} <= fields.keys() <= {"name", "path", "base_model_name"})
    _require("=" not in str(fields["name"]))
    return {"lora": f"{fields['name']}={fields['path']}"}


def _media_limits(text: str) -> Own:
    older = text[:1].isalpha()  # As in image=2,video=0.
    limits = dict(x.split("=") for x in text.split(",")) if older else _object(text)
    images = limits.get("image")
    most = images.get("count") if isinstance(images, dict) else images
    return {"language-model-only": "true"} if most in (0, "0") else {}


def _max_logprobs(text: str) -> Own:
    _require(0 <= int(text) <= 20)
    return {}


def _refused(usage: str, advice: str, *harmless: str) -> VllmFlags:
    """`harmless` are the values that ask for nothing, as does a switch that is off."""
    return VllmFlags(usage, Fate.REFUSED, advice, _only("false", *harmless))


KEPT, NEEDLESS, DIFFERS = Fate.KEPT, Fate.NEEDLESS, Fate.DIFFERS

SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dcp": "decode-context-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-q": "quantization",
    "-cc": "compilation-config",
    "-ac": "attention-config",
    "-sc": "speculative-config",
    "-O": "optimization-level",
    "-asc": "api-server-count",
    "-n": "nnodes",
    "-r": "node-rank",
}
# Flags that are ours too, with the same values.
SAME = (
    "host",
    "port",
    "ssl-certfile",
    "ssl-keyfile",
    "revision",
    "hf-overrides",
    "trust-remote-code",
    "language-model-only",
    "tensor-parallel-size",
    "nnodes",
    "node-rank",
    "master-addr",
    "master-port",
    "headless",
    "device",
    "max-loras",
    "max-lora-rank",
)

TABLE = (
    VllmFlags("served-model-name=...", KEPT, "It is `--served-name`", _to("served-name")),
    VllmFlags("api-key=...", KEPT, "Every word up to the next flag is a key", _to("api-key")),
    VllmFlags(
        "max-model-len=", KEPT, "`8k` is 8,000, `8K` is 8,192, and `auto` leaves it unset", _context
    ),
    VllmFlags(
        "dtype=",
        KEPT,
        "`half` is `float16`, and `float` is `float32`",
        _respelled("dtype", half="float16", float="float32"),
    ),
    VllmFlags(
        "kv-cache-dtype=",
        KEPT,
        "Use `fp8`, which is `fp8_e4m3`, on a GPU, `int8` on a CPU, or `auto` to follow `--dtype`",
        _kv_cache_dtype,
    ),
    VllmFlags("model-impl=", KEPT, "`vllm` is `auto`", _respelled("model-impl", vllm="auto")),
    VllmFlags("log-level=", KEPT, "It may be in capitals", _to("log-level", str.lower)),
    VllmFlags("chat-template=", KEPT, "Give a file, not the template's text", _chat_template),
    VllmFlags(
        "stream-interval=",
        KEPT,
        "It is in seconds here, and a whole number looks like vLLM's count of tokens. Leave it "
        "out, or write seconds with a point, as in `0.05` or `1.0`",
        _stream_interval,
    ),
    VllmFlags(
        "gpu-memory-utilization=",
        KEPT,
        "It is `--device-memory`, as a fraction above 0 and up to 1",
        _utilization,
    ),
    VllmFlags(
        "kv-cache-memory-bytes=", KEPT, "It is `--kv-cache-size`", _to("kv-cache-size", count)
    ),
    VllmFlags("kv-offloading-size=", KEPT, "It is `--host-cache-size`, in GiB", _host_cache),
    VllmFlags(
        "swap-space=",
        KEPT,
        "It is `--host-cache-size`, in GiB, and here for all ranks together",
        _host_cache,
    ),
    VllmFlags(
        "kv-offloading-backend=",
        KEPT,
        "`native` is the host tier. In place of any other, use `--disk-cache`",
        _only("native"),
    ),
    VllmFlags("max-num-seqs=", KEPT, "It is `--max-sequences`", _to("max-sequences")),
    VllmFlags("api-server-count=", KEPT, "It is `--processes`", _to("processes")),
    VllmFlags(
        "max-num-batched-tokens=", KEPT, "It is `--max-step-tokens`", _to("max-step-tokens", count)
    ),
    VllmFlags("max-num-queued-reqs=", KEPT, "It is `--max-queued-jobs`", _to("max-queued-jobs")),
    VllmFlags("shutdown-timeout=", KEPT, "It is `--grace-period`", _to("grace-period")),
    VllmFlags(
        "allowed-origins=...", KEPT, "It is `--cors-origin`, as a JSON list", _to("cors-origin")
    ),
    VllmFlags("allowed-media-domains=...", KEPT, "It is `--picture-host`", _to("picture-host")),
    VllmFlags("hf-token=", KEPT, "It sets `HF_TOKEN`", _to("HF_TOKEN")),
    VllmFlags("download-dir=", KEPT, "It sets `HF_HUB_CACHE`", _to("HF_HUB_CACHE")),
    VllmFlags(
        "lora-modules=...",
        KEPT,
        "It is `--lora`. Give `NAME=SOURCE`, or JSON with a `name` and a `path`",
        _adapter,
    ),
    VllmFlags(
        "quantization=",
        KEPT,
        "A checkpoint's own method, such as AWQ or GPTQ, is detected. `fp8` is `--quantize fp8`, "
        "which rounds the matrices that are stored plain. In place of any other, use `--quantize`",
        _quantization,
    ),
    VllmFlags(
        "speculative-config=",
        KEPT,
        "`ngram` is `--speculate ngram`, and a draft model is `--draft-model`; Tailrace picks the "
        "length of drafts. For MTP, EAGLE and the rest, use one of those or leave it out",
        _speculation,
    ),
    VllmFlags(
        "default-chat-template-kwargs=",
        KEPT,
        "It is `--default-template-kwargs`",
        _to("default-template-kwargs"),
    ),
    VllmFlags(
        "override-generation-config=",
        KEPT,
        "It is `--default-sampling`, and its `max_new_tokens` is `--max-output-tokens`",
        _generation_overrides,
    ),
    VllmFlags(
        "generation-config=",
        KEPT,
        "`auto` takes the model's sampling defaults, and `vllm` none. In place of a folder, use "
        "`--default-sampling`",
        _generation_config,
    ),
    VllmFlags(
        "rope-scaling=",
        KEPT,
        "Its JSON goes into `--hf-overrides`",
        _to("hf-overrides", lambda text: json.dumps({"rope_scaling": _object(text)})),
    ),
    VllmFlags(
        "rope-theta=",
        KEPT,
        "Its number goes into `--hf-overrides`",
        _to("hf-overrides", lambda text: json.dumps({"rope_theta": float(text)})),
    ),
    VllmFlags(
        "enable-chunked-prefill async-scheduling enable-prefix-caching enable-lora "
        "enable-auto-tool-choice enable-reasoning enable-prompt-tokens-details "
        "enable-request-id-headers enable-tokenizer-info-endpoint",
        NEEDLESS,
        "It is always on",
    ),
    VllmFlags(
        "tool-call-parser= reasoning-parser=",
        NEEDLESS,
        "The syntax is detected from the chat template, unless `--dialect` names it",
    ),
    VllmFlags("chat-template-content-format=", NEEDLESS, "It is detected from the chat template"),
    VllmFlags(
        "scheduling-policy=", NEEDLESS, "Requests run by their `priority`, and then by arrival"
    ),
    VllmFlags(
        "enforce-eager",
        NEEDLESS,
        "CUDA graphs stay on. `--kernels reference` runs without them",
    ),
    VllmFlags(
        "compilation-config= optimization-level= performance-mode= cudagraph-capture-sizes=... "
        "cuda-graph-sizes=... max-cudagraph-capture-size= max-seq-len-to-capture= "
        "attention-backend= attention-config= kernel-config= moe-backend= linear-backend= "
        "gdn-prefill-backend= mamba-backend= enable-flashinfer-autotune disable-cascade-attn "
        "disable-custom-all-reduce guided-decoding-backend=",
        NEEDLESS,
        "Tailrace picks its own kernels and graphs; see `--kernels`",
    ),
    VllmFlags(
        "block-size= num-scheduler-steps= use-v2-block-manager preemption-mode= "
        "long-prefill-token-threshold= max-num-partial-prefills= prefix-caching-hash-algo= "
        "disable-hybrid-kv-cache-manager mamba-cache-mode= max-cpu-loras= fully-sharded-loras "
        "mm-processor-cache-gb= mm-processor-cache-type= disable-mm-preprocessor-cache "
        "skip-mm-profiling disable-chunked-mm-input",
        NEEDLESS,
        "It tunes vLLM's scheduler or caches, and Tailrace's need no such setting",
    ),
    VllmFlags(
        "distributed-executor-backend= enable-expert-parallel all2all-backend= mm-encoder-tp-mode= "
        "disable-frontend-multiprocessing max-parallel-loading-workers= "
        "safetensors-load-strategy= use-tqdm-on-load",
        NEEDLESS,
        "Tailrace arranges its own processes and loading, from `--tensor-parallel-size`",
    ),
    VllmFlags(
        "disable-log-requests disable-log-stats disable-uvicorn-access-log uvicorn-log-level= "
        "disable-access-log-for-endpoints= max-log-len=",
        NEEDLESS,
        "`--log-level` sets what is logged. Prompts are left out by default",
    ),
    VllmFlags(
        "no-enable-prefix-caching",
        DIFFERS,
        "The prefix cache stays on. API keys share none of it",
    ),
    VllmFlags("no-enable-chunked-prefill no-async-scheduling", DIFFERS, "It cannot be turned off"),
    VllmFlags("seed=", DIFFERS, "Only a request's own `seed` makes its answer repeatable"),
    VllmFlags(
        "runner= task= convert=",
        DIFFERS,
        "The checkpoint decides whether a model generates, embeds or reranks, and `/v1/models` "
        "shows which. No other task is served",
        _only("auto", "none", "generate", "pooling", "embed", "embedding", "score"),
    ),
    VllmFlags(
        "tokenizer-mode= config-format= load-format=",
        DIFFERS,
        "Tailrace reads a model's Hugging Face or GGUF files, and no other format; leave it out",
        _only("auto", "hf", "slow", "mistral", "safetensors", "fastsafetensors", "gguf"),
    ),
    VllmFlags(
        "limit-mm-per-prompt=",
        DIFFERS,
        "No images is `--language-model-only`. Any other count gives way to Tailrace's own limit, "
        "and video and audio are refused",
        _media_limits,
    ),
    VllmFlags(
        "max-logprobs=",
        DIFFERS,
        "A request may always ask for up to 20, and no more",
        _max_logprobs,
    ),
    VllmFlags(
        "lora-dtype= mamba-cache-dtype= mamba-ssm-cache-dtype=",
        DIFFERS,
        "Tailrace picks these number formats itself; see `--dtype`",
    ),
    VllmFlags(
        "enable-log-requests enable-log-outputs",
        DIFFERS,
        "Prompts and answers stay out of the log, unless `--log-prompts` lets them in",
    ),
    VllmFlags(
        "additional-config=",
        DIFFERS,
        "It is for vLLM's platform plugins, such as Ascend's, and has no effect here",
    ),
    _refused(
        "pipeline-parallel-size=",
        "Tailrace splits every layer, and has no pipeline. Leave it out, and multiply "
        "`--tensor-parallel-size` by it, which may span the machines of `--nnodes`",
        "1",
    ),
    _refused(
        "decode-context-parallel-size= prefill-context-parallel-size=",
        "Leave it out, and split a model over GPUs with `--tensor-parallel-size`",
        "1",
    ),
    _refused(
        "data-parallel-size= data-parallel-size-local= data-parallel-address= "
        "data-parallel-rpc-port=",
        "Leave it out, and start a `tailrace worker` for each copy, with one `--redis-url` for all",
        "1",
    ),
    _refused("cpu-offload-gb=", "Use `--quantize`, or for experts `--expert-cache`", "0"),
    _refused(
        "num-gpu-blocks-override= kv-transfer-config= kv-events-config= calculate-kv-scales",
        "Leave it out, and see `--kv-cache-size`, `--kv-cache-dtype` and `--disk-cache`",
    ),
    _refused(
        "tokenizer= tokenizer-revision= code-revision= hf-config-path= skip-tokenizer-init",
        "Leave it out. The tokenizer and the config come from the model's own files, at its "
        "`--revision`; `--hf-overrides` and `--chat-template` change them",
    ),
    _refused(
        "pooler-config= override-pooler-config=",
        "Leave it out. Pooling comes from the checkpoint's `modules.json` and `1_Pooling` folder",
    ),
    _refused(
        "mm-processor-kwargs= media-io-kwargs= interleave-mm-strings",
        "Leave it out. Images are prepared as the model's `preprocessor_config.json` says",
    ),
    _refused(
        "allowed-local-media-path=",
        "Leave it out, and send images as data URLs, or from a `--picture-host`",
    ),
    _refused(
        "speculative-model= num-speculative-tokens= spec-method= spec-model= spec-tokens=",
        "Use `--speculate ngram` or `--draft-model`",
    ),
    _refused(
        "tool-parser-plugin= reasoning-parser-plugin= tool-server= logits-processors=... "
        "io-processor-plugin= worker-cls= worker-extension-cls= scheduler-cls=",
        "Leave it out, since Tailrace loads no plugins. `--dialect` names a syntax of tool calls",
    ),
    _refused(
        "enable-force-include-usage",
        "Leave it out, and set `stream_options.include_usage` in requests",
    ),
    _refused(
        "enable-per-request-metrics enable-server-load-tracking",
        "Leave it out. Timings and load are at `/metrics`, and each request's are in its trace",
    ),
    _refused(
        "otlp-traces-endpoint= collect-detailed-traces=...",
        "Leave it out, and set `OTEL_EXPORTER_OTLP_TRACES_ENDPOINT` and "
        "`OTEL_EXPORTER_OTLP_PROTOCOL`",
    ),
    _refused(
        "structured-outputs-config=",
        "Leave it out, and give options in a request's `structured_outputs`",
    ),
    _refused(
        "trust-request-chat-template",
        "Leave it out, and give the template with `--chat-template`",
    ),
    _refused("return-tokens-as-token-ids", "Leave it out, and set `return_token_ids` in requests"),
    _refused(
        "logprobs-mode=",
        "Leave it out. Log-probabilities are those of the model, before any sampling setting",
        "raw_logprobs",
    ),
    _refused(
        "disable-sliding-window", "Leave it out, and set `--max-model-len` to the window's size"
    ),
    _refused(
        "uds= root-path= middleware= ssl-ca-certs= ssl-cert-reqs= ssl-ciphers= enable-ssl-refresh "
        "disable-fastapi-docs",
        "Leave it out, and have a reverse proxy do this in front of `--host` and `--port`",
        "0",
    ),
    _refused(
        "allow-credentials allowed-methods= allowed-headers=",
        "Leave it out. A `--cors-origin` may use every route, with a key in its headers",
        '["*"]',
    ),
    _refused(
        "enable-sleep-mode", "Leave it out. `tailrace drain` stops a worker and frees its memory"
    ),
    _refused(
        "enable-prompt-embeds enable-mm-embeds", "Leave it out, and send text, token ids or images"
    ),
)
BY_NAME = {name: flags for flags in TABLE for name in flags.names}
