"""How far each number format's predictions lie from those of float32, on the native kernels.

    python -m benchmarks.accuracy [--llama-perplexity PATH --gguf FILE ...]

`fp8-activations` is `--quantize fp8` as a card with 8-bit tensor cores computes it. It and `kv-fp8`
run on the reference.

The prose is Python's `pydoc_data.topics`, and the code its `argparse.py`. Each is cut into chunks
of 512 tokens, whose second halves are scored, as llama-perplexity does. The float32 predictions go
to a temporary file in that program's format, so both programs run GGUF files on the same tokens
against the same predictions. For SmolLM2 it takes 25 MB for each chunk of one text.
"""

from __future__ import annotations

import argparse
import inspect
import math
import re
import statistics
import struct
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

from tailrace.kernels.cpu.host import usable_cores
from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.kernels.reference.fp8 import Fp8ReferenceBackend
from tailrace.kernels.select import select_backend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.loader import load_model
from tests.support.models import SMOL

CONTEXT = 512
SCORED = range(CONTEXT // 2, CONTEXT - 1)  # Positions, each of which predicts the next token.
DEPTH = 16  # The file resolves log-probabilities down to this far below the highest.
TEXTS = {"prose": "\n".join(topics.values()), "code": inspect.getsource(argparse)}
FORMATS = {
    "bfloat16": {},
    "fp8": {"quantize": "fp8"},
    "fp8-activations": {"quantize": "fp8", "kernels": "rounding"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "kv-int8": {"kv_cache_dtype": "int8"},
    "kv-fp8": {"kv_cache_dtype": "fp8", "kernels": "reference"},
}


class Result(NamedTuple):
    """Means over tokens."""

    loss: float
    divergence: float = 0.0
    agreement: float = 1.0


def mean(results: Iterable[Result]) -> Result:
    return Result(*map(statistics.fmean, zip(*results, strict=True)))


def predict(
    checkpoint: Checkpoint,
    chunks: Tensor,
    threads: int,
    dtype: str = "bfloat16",
    quantize: str | None = None,
    kernels: str = "native",
    **options: str,
) -> Iterator[Tensor]:
    """Each chunk's log-probabilities at the scored positions."""
    backend = select_backend(
        device="cpu",
        dtype=dtype,
        kernels="reference" if kernels == "rounding" else kernels,
        threads=threads,
        stored_dtype=checkpoint.dtype,
        shapes=checkpoint.shapes,
        **options,
    )
    if kernels == "rounding":
        backend = Fp8ReferenceBackend(backend.device, backend.dtype)
    model = load_model(checkpoint, backend, CONTEXT, quantize=quantize)
    pages = list(range(CONTEXT // backend.page_size))
    execute = model.executor(Capacity(len(pages), len(pages), 1), 1)
    for chunk in chunks.tolist():
        step = ForwardBatch(
            chunk, [SequenceMetadata(0, CONTEXT, pages, pages, NOWHERE, 0)], list(SCORED)
        )
        yield execute(step).log_softmax(-1)


def loss(log_probabilities: Tensor, chunk: Tensor) -> float:
    return -log_probabilities.gather(1, chunk[SCORED.start + 1 :, None]).mean().item()


class Baseline:
    """The file of `--kl-divergence-base`. A row is a scale, an offset, and 16 bits a token."""

    def __init__(self, path: Path, chunks: Tensor, vocabulary: int) -> None:
        self.path = path
        self._chunks = chunks
        self._vocabulary = vocabulary
        sizes = struct.pack("=iii", CONTEXT, vocabulary, len(chunks))
        self._header = b"_logits_" + sizes + chunks.int().numpy().tobytes()

    def write(self, predictions: Iterable[Tensor]) -> Result:
        results = []
        with self.path.open("wb") as file:
            file.write(self._header)
            for chunk, predicted in zip(self._chunks, predictions, strict=True):
                rows, scale, offset, codes = self._block()
                offset[:] = predicted.amax(-1, keepdim=True) - DEPTH
                scale[:] = DEPTH / 0xFFFF
                codes[:] = (predicted - offset).div_(scale).round_().clamp_(0, 0xFFFF)
                file.write(rows.numpy().data)
                results.append(Result(loss(predicted, chunk)))
        return mean(results)

    def compare(self, predictions: Iterable[Tensor]) -> Result:
        results = []
        with self.path.open("rb") as file:
            file.seek(len(self._header))
            for chunk, predicted in zip(self._chunks, predictions, strict=True):
                rows, scale, offset, codes = self._block()
                file.readinto(rows.numpy().data)
                base = codes.float().mul_(scale).add_(offset)
                terms = (base - predicted).mul_(base.exp()).masked_fill_(base <= -DEPTH, 0)
                same = (base.argmax(-1) == predicted.argmax(-1)).float().mean().item()
                results.append(Result(loss(predicted, chunk), terms.sum(-1).mean().item(), same))
        return mean(results)

    def _block(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One chunk's rows, and views of their three parts."""
        size = self._vocabulary
        rows = torch.zeros(len(SCORED), 2 + -(-size // 2), dtype=torch.float32)
        return rows, rows[:, :1], rows[:, 1:2], rows.view(torch.uint16)[:, 4 : 4 + size]


def score_gguf(program: Path, model: Path, baseline: Baseline, threads: int) -> Result:
    command = [program, "-m", model, "-c", CONTEXT, "-b", CONTEXT, "-t", threads]
    command += ["--kl-divergence", "--kl-divergence-base", baseline.path]
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    output = run.stdout + run.stderr

    def figure(label: str) -> float:
        if not (found := re.search(rf"^{label} *: *(-?[\d.]+)", output, re.MULTILINE)):
            raise SystemExit(f"{program} gave no result for {model}:\n{output[-2000:]}")
        return float(found[1])

    perplexity = figure(r"Mean PPL\(Q\)")
    return Result(math.log(perplexity), figure("Mean +KLD"), figure("Same top p") / 100)


def report(results: dict[str, list[Result]]) -> None:
    kinds = " | ".join(f"KL, {kind}" for kind in TEXTS)
    print(f"| Format | KL divergence | {kinds} | Perplexity | Change | Same top token |")
    print("| --- " * (5 + len(TEXTS)) + "|")
    base = mean(results["float32"])
    for name, parts in results.items():
        whole = mean(parts)
        divergences = " | ".join(f"{result.divergence:.5f}" for result in (whole, *parts))
        print(
            f"| {name} | {divergences} | {math.exp(whole.loss):.3f} "
            f"| {math.expm1(whole.loss - base.loss):+.2%} | {whole.agreement:.1%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--chunks", type=int, default=40, help="of each text")
    parser.add_argument("--formats", nargs="*", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--llama-perplexity", type=Path, default=Path("llama-perplexity"))
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="of the same model")
    options = parser.parse_args()
    checkpoint, threads = Checkpoint.open(options.model), options.threads
    tokenizer = checkpoint.source.tokenizer()
    results = defaultdict(list)
    for kind, text in TEXTS.items():
        tokens = tokenizer.encode(text, add_special_tokens=False)
        if not 0 < options.chunks <= len(tokens) // CONTEXT:
            parser.error(f"the {kind} has from 1 to {len(tokens) // CONTEXT} chunks")
        chunks = torch.tensor(tokens[: options.chunks * CONTEXT]).view(-1, CONTEXT)
        with tempfile.TemporaryDirectory() as folder:
            baseline = Baseline(Path(folder, "float32.kld"), chunks, checkpoint.vocab_size)
            exact = predict(checkpoint, chunks, threads, "float32")
            results["float32"].append(baseline.write(exact))
            for name in options.formats:
                predictions = predict(checkpoint, chunks, threads, **FORMATS[name])
                results[name].append(baseline.compare(predictions))
            for path in options.gguf:
                predictions = predict(Checkpoint.open(str(path)), chunks, threads, "bfloat16")
                results[path.stem].append(baseline.compare(predictions))
                result = score_gguf(options.llama_perplexity, path, baseline, threads)
                results[f"llama.cpp, {path.stem}"].append(result)
    print(f"{options.model}, {len(TEXTS) * options.chunks * len(SCORED):,} scored tokens\n")
    report(results)


if __name__ == "__main__":
    main()
