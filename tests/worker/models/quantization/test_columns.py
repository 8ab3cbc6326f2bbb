"""A rank's part of a matrix has the values of the whole, wherever it is cut."""

import pytest
import torch

from tailrace.kernels.interface.packed import CODINGS, RUN
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.models.layers import linears
from tailrace.worker.models.weights.reader import MatrixReader
from tests.worker.models.running import cpu_backend

NAME, OUTPUTS, INPUTS = "model.layers.0.mlp.down_proj.weight", 64, 96
ROWS = torch.tensor([*range(21, 35), 60, 11, 12])
CUTS = [range(96), range(32, 64), range(48, 96), range(24), range(24, 48), range(7, 90)]


def values(backend, weight, inputs):
    return linears.linear(backend, [weight])(torch.eye(inputs)).T


def assert_parts_match(matrices):
    backend = matrices.backend
    whole = values(backend, matrices.read(NAME, OUTPUTS, INPUTS), INPUTS)
    for columns in CUTS:
        part = matrices.read(NAME, OUTPUTS, INPUTS, ROWS, columns)
        assert torch.equal(values(backend, part, len(columns)), whole[ROWS][:, columns])


@pytest.mark.parametrize(
    "form", ["w4a16-asymmetric", "gptq-ordered", "awq", "w8a16", "fp8-block", "nvfp4", "mxfp4"]
)
def test_part_of_a_packed_matrix_is_not_rounded_again(write, form):
    weights = Checkpoint.open(str(write(form, "llama"))).weights
    assert_parts_match(MatrixReader(weights, cpu_backend("reference")))


@pytest.mark.parametrize("scheme", [None, "int4", "int8"])
def test_part_of_a_plain_matrix_is_rounded_as_the_whole(plain, scheme):
    weights = Checkpoint.open(str(plain("llama"))).weights
    assert_parts_match(MatrixReader(weights, cpu_backend("reference"), scheme))


def test_cut_keeps_the_promise_about_runs_of_codes(plain):
    matrices = MatrixReader(
        Checkpoint.open(str(plain("llama"))).weights, cpu_backend("reference"), "int8"
    )
    matrix = matrices.read(NAME, OUTPUTS, INPUTS, columns=range(7, 90)).matrix
    runs = CODINGS["int8"].decode(matrix.codes).float().view(-1, RUN)
    assert runs.norm(dim=1).max() <= matrix.packing.max_norm
