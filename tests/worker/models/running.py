"""Runs a model over a back end, and transformers over the same files."""

import contextlib
import itertools
import json
import random

import pytest
import torch
from safetensors.torch import load, save_file

from tailrace.kernels.interface.backend import ForwardBatch
from tailrace.kernels.interface.lora import NO_ADAPTER
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.kernels.reference.backend import ReferenceBackend
from tailrace.worker.models.adapters import read_adapter
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.interface import Capacity
from tailrace.worker.models.layers.lora import AdapterLayers, LoraLimits
from tailrace.worker.models.loader import load_model
from tests.support.checkpoints import auto_model


def cpu_backend(name, dtype=torch.float32):
    if name == "reference":
        return ReferenceBackend(torch.device("cpu"), dtype)
    native = pytest.importorskip("tailrace.kernels.cpu.backend", exc_type=ImportError)
    return native.CpuBackend(dtype, 1)


def random_tokens(*lengths, vocab_size=256):
    rng = random.Random(0)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]


@contextlib.contextmanager
def edit_weights(folder):
    path = folder / "model.safetensors"
    tensors = load(path.read_bytes())
    yield tensors
    save_file(tensors, path, metadata={"format": "pt"})


@contextlib.contextmanager
def edit_config(folder):
    path = folder / "config.json"
    fields = json.loads(path.read_text())
    yield fields
    path.write_text(json.dumps(fields))


def expected_logits(folder, sequences, **changes):
    from transformers import AutoConfig

    auto = auto_model(AutoConfig.from_pretrained(folder))
    model = auto.from_pretrained(folder, dtype=torch.float32, **changes)
    with torch.no_grad():
        return [model(torch.tensor([tokens])).logits[0] for tokens in sequences]


def adapted_logits(folder, backend, adapters, sequences, **options):
    """`our_logits`, where each sequence has the adapter in that folder, or none."""
    base = Checkpoint.open(str(folder)).weights
    read = {slot: read_adapter(path, base) for slot, path in enumerate(adapters) if path}
    heads = max((slot + 1 for slot, x in read.items() if x.head is not None), default=0)
    layers = AdapterLayers(LoraLimits(max(read) + 1, max(x.rank for x in read.values()), heads))

    def adapt():
        for slot, weights in read.items():
            layers.check(weights)
            layers.load(slot, weights)
        return [slot if path else NO_ADAPTER for slot, path in enumerate(adapters)]

    return our_logits(folder, backend, sequences, adapters=layers, adapt=adapt, **options)


def our_logits(
    folder, backend, sequences, chunks=(19, 1, 1, 7, 1), overrides=None, every=1, **loading
):
    """The logits at `every`th position, with the sequences run together on shuffled pages.

    Each sequence takes the sizes in `chunks` in turn, from a place of its own, so that steps mix
    prefill with decode. Recurrent state stays in its slot for one step, and moves in the next.
    """
    native = loading.pop("native", True)
    adapt = loading.pop("adapt", lambda: [NO_ADAPTER] * len(sequences))
    checkpoint = Checkpoint.open(str(folder), overrides=overrides, native=native)
    model = load_model(checkpoint, backend, max(map(len, sequences)), **loading)
    adapters = adapt()
    needs = [-(-len(tokens) // backend.page_size) for tokens in sequences]
    free = random.Random(0).sample(range(sum(needs)), sum(needs))
    pages = [[free.pop() for _ in range(need)] for need in needs]
    execute = model.executor(Capacity(sum(needs), sum(needs), 2 * len(sequences)), len(sequences))
    slots = [NOWHERE] * len(sequences)
    done = [0] * len(sequences)
    logits = [[] for _ in sequences]
    for turn in itertools.count():
        spans, tokens = {}, []
        for index, sequence in enumerate(sequences):
            if new := sequence[done[index] :][: chunks[(turn + index) % len(chunks)]]:
                passed = max(0, done[index] + 1 - model.footprint.window) // backend.page_size
                in_reach = [NOWHERE] * passed + pages[index][passed:]
                source, slots[index] = slots[index], 2 * index + turn // 2 % 2
                spans[index] = SequenceMetadata(
                    done[index], len(new), pages[index], in_reach, source, slots[index]
                )._replace(adapter=adapters[index])
                tokens += new
                done[index] += len(new)
        if not spans:
            break
        wanted = [[(s.start + i) % every == 0 for i in range(s.length)] for s in spans.values()]
        rows = list(itertools.compress(range(len(tokens)), itertools.chain(*wanted)))
        parts = execute(ForwardBatch(tokens, list(spans.values()), rows)).split(
            list(map(sum, wanted))
        )
        for index, part in zip(spans, parts, strict=True):
            logits[index].append(part.to("cpu", copy=True))
    return [torch.cat(parts) for parts in logits]
