"""The sampler's tiles, and a whole step of it beside the sampler that it falls back on."""

import torch

from tailrace.kernels.cuda.sample import sample
from tailrace.kernels.cuda.sampler import GraphSampler
from tailrace.kernels.cuda.sampler_kernels import Stages, Tiles
from tailrace.kernels.interface.sampling import Draw, Penalties, SampleBatch, SamplerLimits
from tailrace.kernels.reference.sampling import HostSampler

TILES = [Tiles(), Tiles(block=4096, block_warps=8), Tiles(row_warps=8), Tiles(group=128, tile=32)]
# A draw's settings, and the spread of its logits: a model's are steep, and random weights' flat.
DRAWS = {
    "greedy": ({}, 4),
    "top-k 20 and top-p 0.95": ({"temperature": 0.6, "top_k": 20, "top_p": 0.95}, 4),
    "temperature 1": ({"temperature": 1.0}, 4),
    "top-p 0.9": ({"temperature": 1.0, "top_p": 0.9}, 4),
    "top-p 0.9, flat": ({"temperature": 1.0, "top_p": 0.9}, 0.5),
    "top-k 5000, flat": ({"temperature": 1.0, "top_k": 5000}, 0.5),
}


def batch_of(rows, settings):
    return SampleBatch(list(range(rows)), [Draw(row, **settings) for row in range(rows)])


def tune(trial):
    size, counts = trial.sizes((151936, [1, 16, 256]), toy=(96, [1]))
    limits = SamplerLimits(size, counts[-1], counts[-1])
    samplers = {}
    for tiles in trial.sizes(TILES, toy=TILES[:1]):
        name = " ".join(map(str, tiles))
        samplers[name] = GraphSampler(limits, trial.device, tiles)
    trial.note(f"Tiles are named by: {', '.join(Tiles._fields)}")
    for name, (settings, spread) in DRAWS.items():
        for rows in counts:
            logits = spread * trial.random(rows, size, dtype=torch.float32)
            kernels(trial, f"{name}, {rows} rows", samplers, logits, batch_of(rows, settings))
    for rows in counts:
        steps(
            trial, next(iter(samplers.values())), 4 * trial.random(rows, size, dtype=torch.float32)
        )


def kernels(trial, case, samplers, logits, batch):
    stages = Stages(edits=False, noise=batch.draws[0].temperature > 0, logprobs=False)

    def launcher(sampler):
        tokens = sampler(logits, batch).on_device

        def launch():
            sampler.launch(len(logits), stages)
            return tokens

        return launch

    choices = {name: launcher(sampler) for name, sampler in samplers.items()}
    trial.compare(case, choices, bytes=logits.nbytes, tolerance=0)


def steps(trial, ours, logits):
    """With the host's work, and the wait for the tokens."""
    (rows, size), theirs = logits.shape, HostSampler(sample)
    settings, _ = DRAWS["top-k 20 and top-p 0.95"]
    penalized, scored = batch_of(rows, settings), batch_of(rows, settings)
    scored.logprobs = dict.fromkeys(range(rows), 5)
    for row in range(rows):
        penalized.penalties[row] = Penalties()
        for token in range(row, size, 150):
            penalized.penalties[row].set(token, 1.0, 0.0)  # Logits are edited at every repeat.
    cases = {"greedy": batch_of(rows, {}), "penalties": penalized, "5 logprobs": scored}
    for name, batch in cases.items():
        choices = {
            "one graph": lambda batch=batch: torch.tensor(ours(logits, batch).read().tokens),
            "host": lambda batch=batch: torch.tensor(theirs(logits, batch).read().tokens),
        }
        trial.compare(f"a whole step, {name}, {rows} rows", choices, graph=False, tolerance=0)
