"""The Triton kernels of DeepSeek V4's own operations, against the reference."""

import pytest
import torch
from structlog.testing import capture_logs

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tailrace.kernels.cuda import compressor, hyper, rope_pairs
from tailrace.kernels.cuda.experts import route_by_token
from tailrace.kernels.cuda.tables import SlotTables, slot_columns, upload
from tailrace.kernels.interface.backend import HyperConnection
from tailrace.kernels.interface.experts import Router
from tailrace.kernels.interface.state import NOWHERE, SequenceMetadata
from tailrace.kernels.reference import compressor as plain
from tests.kernels.cuda.triton_operands import checks
from tests.support import compression

PADDING = 2


def padded(on, kernel):
    """As in a graph: with rows of NaN that are in no span, and an empty span on a scratch slot."""

    def compress(spans, values, gates, bias, positions, cache):
        columns = slot_columns([*spans, SequenceMetadata(0, 0, (), (), NOWHERE, len(cache.data))])
        columns[1] += [0] * PADDING
        states = torch.cat([cache.data, cache.data[:1]])
        values, gates = (torch.cat([x, x[:PADDING] * torch.nan]) for x in (values, gates))
        positions = torch.cat([positions, positions.new_zeros(PADDING)])
        out = kernel(values, gates, bias, positions, states, *upload(columns, on.device))
        cache.data.copy_(states[:-1])
        assert not out[-PADDING:].any()
        return out[:-PADDING]

    return compress


@checks("_compress", "_store_open")
@pytest.mark.parametrize("size", compression.SIZES)
def test_entries_pass_between_slots_and_padding_touches_none(on, size):
    values, gates, bias = (x.to(on.device) for x in compression.operands(*size))
    values, gates = values.to(on.dtype), gates.to(on.dtype)
    expected = compression.whole(values.float(), gates.float(), bias).to(on.dtype)
    for kernel in (compressor.tiled, plain.compress):
        rows, positions = compression.in_steps(
            on.reference, padded(on, kernel), values, gates, bias
        )
        on.assert_close(rows, expected[positions])


def test_compressor_that_is_wrong_gives_way(on, monkeypatch):
    values, gates, bias = on.view(4, 2, 5), on.view(4, 2, 5), on.wide(2, 2, 5)
    span = SequenceMetadata(0, 4, (), (), NOWHERE, 0)
    positions, *slots = upload([range(4), *slot_columns([span])], on.device)
    monkeypatch.setattr(compressor, "tiled", lambda values, *_: values[:, 0])
    with capture_logs() as logs:
        out = compressor.compress(
            values, gates, bias, positions, on.wide(1, 2, 3, 5), SlotTables(*slots)
        )
    assert [log["kernel"] for log in logs] == ["compressor"]
    on.assert_close(out, compression.whole(values.float(), gates.float(), bias).to(on.dtype))


@checks("_collapse_streams", "_expand_streams")
@pytest.mark.parametrize(("count", "width"), [(4, 64), (3, 1100)])
def test_streams_collapse_and_expand(on, count, width):
    streams, logits = on.view(2, count, width), count * (count + 2)
    products = 3 * on.wide(2, logits)
    products[0, -1] = 300
    connection = HyperConnection(on.wide(logits), on.wide(logits), 1e-3, 1e-2, 3)
    x, mixing = on.reference.collapse_streams(streams, products, connection)
    on.assert_close(hyper.collapse(streams, products, connection), (x, mixing))
    expected = on.reference.expand_streams(x, streams, mixing)
    on.assert_close(hyper.expand(x, streams, mixing), expected)


@checks("_rope_pairs")
@pytest.mark.parametrize(("lag", "inverse"), [(3, False), (0, True)])
def test_pairs_turn(on, lag, inverse):
    ours, table, positions = on.view(3, 19, 30), on.wide(9, 22), on.integers(0, 9, 3)
    theirs, positions[0] = ours.clone(), 1
    rope_pairs.rotate(ours, positions, table, lag, inverse)
    on.reference.rope_pairs(theirs, positions, table, lag, inverse)
    on.assert_close(ours, theirs)


@checks("_route_by_token")
def test_tokens_take_the_experts_that_their_table_lists(on):
    router = Router(11, 3, True, held=range(2, 9), scales=on.wide(11), scoring="sqrtsoftplus")
    operands = on.view(5, 11), on.integers(0, 7, 5), on.integers(0, 11, 7, 3).int(), router
    on.assert_close(route_by_token(*operands), on.reference.route_by_token(*operands))
