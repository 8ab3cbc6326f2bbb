"""Runs Triton kernels on a CPU for the length of one test.

`TRITON_INTERPRET` would do so for the whole process, and so for the tests meant for a card.
"""

import functools

import numpy
import torch


def install(monkeypatch, launch=lambda kernel: kernel()):
    """Returns a set, which gains the name of each kernel that is launched."""
    from triton.language import zeros
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpretedFunction, _patch_lang
    from triton.runtime.jit import JITFunction

    interpreted = functools.cache(InterpretedFunction)
    launched = set()

    def run(self, *args, **kwargs):
        @numpy.errstate(all="ignore")
        def kernel():
            patches = _patch_lang(zeros.fn)  # Triton's own helpers use a module that ours do not.
            try:
                interpreted(self.fn).run(*args, **kwargs)
            finally:
                patches.restore()

        launched.add(self.fn.__name__)
        launch(kernel)

    def call(self, *args, **kwargs):
        return interpreted(self.fn).rewrite()(*args, **kwargs)

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", call)
    monkeypatch.setattr(interpreter, "_convert_float", _with_exact_fp8(interpreter._convert_float))
    monkeypatch.setattr(
        interpreter, "_patch_lang_tensor", _with_index(interpreter._patch_lang_tensor)
    )
    return launched


def _with_exact_fp8(convert):
    """The interpreter's own E4M3 breaks ties upwards, loses carries and has no NaN."""

    def cast(values, source, target, rounding):
        if target.is_fp8e4nv():
            wide = torch.tensor(values).float().clamp(-448, 448)  # As a card saturates.
            return wide.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if source.is_fp8e4nv():
            wide = torch.tensor(values).view(torch.float8_e4m3fn).float().numpy()
            return wide.astype(f"float{target.primitive_bitwidth}")
        return convert(values, source, target, rounding)

    return cast


def _with_index(patch_tensor):
    """Triton 3.6 converts an array of one element to an integer, which numpy now refuses."""

    def patch(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patch
