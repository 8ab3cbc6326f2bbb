"""Times one area's choices of kernel and tile side by side. `tune` runs this for every area."""

import argparse
import importlib
import statistics
import sys
import time
import traceback

import pytest
import torch

from tests.kernels.cuda import flashinfer_stand_in, triton_interpreter
from tests.support.card import tuning

_REPEATS = 20
_FLUSH_BYTES = 256 * 2**20  # Several times any card's L2 cache.


class Trial:
    """What an area's `tune` is given. With no card, sizes are toys and each choice runs once."""

    def __init__(self, device, timed=True):
        self.toy = device == "cpu"
        self.device = torch.device("cpu" if self.toy else "cuda:0")
        self.dtype = torch.float16 if self.toy else torch.bfloat16
        self.failures = 0
        self._timed = timed and not self.toy

    def sizes(self, real, toy):
        return toy if self.toy else real

    def random(self, *size, dtype=None):
        return torch.randn(size, device=self.device).to(dtype or self.dtype)

    def note(self, text):
        print(text, flush=True)

    def compare(self, case, choices, *, bytes=None, flops=None, graph=True, tolerance=0.05):
        """Prints and returns the seconds of each choice. The first is the default.

        Choices that return a tensor must agree with the first, relative to its largest value.
        """
        self.note(f"\n{case}")
        times, expected = {}, None
        for name, choice in choices.items():
            try:
                result = choice()
                result = result.float().clone() if isinstance(result, torch.Tensor) else None
                seconds = self._time(choice, graph)
            except Exception:
                self.failures += 1
                self.note(f"  {name}: FAILED\n{traceback.format_exc(-4)}")
                continue
            if not times:
                expected = result
            times[name] = seconds
            cells = [f"{seconds * 1e6:10.1f} us", f"{seconds / next(iter(times.values())):6.2f}x"]
            cells += [f"{bytes / seconds / 1e12:5.2f} TB/s"] if bytes else []
            cells += [f"{flops / seconds / 1e12:5.0f} TFLOP/s"] if flops else []
            if tolerance is not None and _differs(result, expected, tolerance):
                self.failures += 1
                cells.append("FAILED: its result is not the first's")
            self.note(f"  {name:<32}{'  '.join(cells)}")
        if len(times) > 1:
            self.note(f"  fastest: {min(times, key=times.get)}")
        return times

    def _time(self, choice, graph):
        if not self._timed:
            started = time.perf_counter()
            choice()
            return time.perf_counter() - started
        return _replayed(choice) if graph else _eager(choice)


def _differs(result, expected, tolerance):
    if result is None or expected is None:
        return False
    if result.shape != expected.shape:
        return True
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    return not torch.allclose(result, expected, rtol=0, atol=tolerance * scale)


def _eager(choice):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(_REPEATS):
        choice()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / _REPEATS


def _replayed(choice):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        choice()
    # Reading evicts the operands, and unlike writing leaves nothing to be written back meanwhile.
    filler = torch.empty(_FLUSH_BYTES // 4, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPEATS)]
    for start, end in spans:
        filler.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans) / 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("area", choices=tuning.areas())
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--untimed", action="store_true", help="only compile each choice")
    options = parser.parse_args()
    trial = Trial(options.device, not options.untimed)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if trial.toy:
            triton_interpreter.install(monkeypatch)
            flashinfer_stand_in.install(monkeypatch)
        area = importlib.import_module(f"{tuning.__name__}.{options.area}")
        trial.note(area.__doc__.splitlines()[0])
        torch.manual_seed(0)
        area.tune(trial)
    return int(trial.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
