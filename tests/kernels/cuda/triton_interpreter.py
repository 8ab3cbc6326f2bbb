"""Runs Triton kernels on a CPU for the length of one test.

`TRITON_INTERPRET` would do so for the whole process, and so for the tests meant for a card.
"""

import functools

import numpy


def install(monkeypatch, launch=lambda kernel: kernel()):
    """Returns a set, which gains the name of each kernel that is launched."""
    from triton.language import zeros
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
    return launched
