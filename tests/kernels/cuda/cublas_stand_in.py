"""`torch._scaled_mm` on a CPU, which refuses what torch's CUDA build or cuBLAS would."""

import torch


def install(monkeypatch):
    """Returns a list, which gains the number of tokens of each call."""
    calls = []

    def scaled_mm(a, b, scale_a, scale_b, bias=None, *, out_dtype, use_fast_accum):
        (tokens, inputs), outputs = a.shape, b.shape[1]
        assert a.dtype == b.dtype == torch.float8_e4m3fn
        assert scale_a.dtype == scale_b.dtype == torch.float32
        assert a.is_contiguous()
        assert b.T.is_contiguous()
        assert inputs % 16 == outputs % 16 == 0
        assert all(x.data_ptr() % 16 == 0 for x in (a, b, scale_a, scale_b, bias) if x is not None)
        assert bias is None or (bias.dtype, bias.shape) == (out_dtype, (outputs,))
        groups = scale_a.shape[1]
        assert (scale_a.shape, scale_b.shape) == ((tokens, groups), (groups, outputs))
        assert scale_a.T.is_contiguous()
        assert scale_b.is_contiguous()
        if groups > 1:
            assert inputs == 128 * groups
            assert tokens % 4 == 0
            assert bias is None
            assert not use_fast_accum
        calls.append(tokens)
        left = a.float() * scale_a.repeat_interleave(inputs // groups, 1)
        out = left @ (b.float() * scale_b.repeat_interleave(inputs // groups, 0))
        return (out if bias is None else out + bias).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    return calls
