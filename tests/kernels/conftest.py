import pytest
import torch

from tests.kernels.cuda import triton_interpreter
from tests.kernels.cuda.triton_operands import Operands


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def on(request, monkeypatch):
    """Runs a test in Triton's interpreter, and on a real card under `pytest -m cuda`."""
    if request.param == "cuda":
        yield Operands("cuda", torch.bfloat16)
        return
    launched = triton_interpreter.install(monkeypatch)
    yield Operands("cpu", torch.float32)  # The interpreter cannot multiply in bfloat16.
    assert getattr(request.function, "kernels", set()) <= launched
