"""Compiles every kernel for the cards named, at real models' sizes, and prints what each needs.

Compiling is slow. So each card takes other formats of weights, and only some of the tiles.
"""

import argparse
import importlib
import json
import pkgutil
import types

from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from tests.kernels.cuda import launches
from tests.kernels.cuda.launches import FEW, MANY

AREAS = [module.name for module in pkgutil.iter_modules(launches.__path__)]


def variants(launch, counts):
    """The name of each kernel that these numbers of tokens need, by its key. Compiles nothing."""
    found = {}

    def skip(*, key, fn, **_):
        found[fn.name, key] = fn.name
        return True

    knobs.runtime.jit_cache_hook = skip
    for tokens in counts:
        launch(tokens)
    knobs.runtime.jit_cache_hook = None
    return found


def report(capability, areas):
    kernels, late = {}, []
    run = JITFunction.run

    def only_compile(self, *args, warmup, **kwargs):
        if kernel := run(self, *args, warmup=True, **kwargs):
            assert kernel.asm["cubin"]
            kernels[kernel.hash] = {
                "name": kernel.name,
                "shared": kernel.metadata.shared,
                "tensor_cores": "mma." in kernel.asm["ptx"],
                "flushes_subnormals": "fma.rn.ftz" in kernel.asm["ptx"],
            }

    card = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    driver.set_active(card)
    JITFunction.run = only_compile
    modules = [importlib.import_module(f"{launches.__name__}.{area}") for area in areas]
    for launch, tokens in (each for module in modules for each in module.launches(capability)):
        first = variants(launch, [FEW])
        late += [name for key, name in variants(launch, [16, 37, MANY]).items() if key not in first]
        launch(tokens)
    JITFunction.run = run
    return {"kernels": list(kernels.values()), "late": late}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", nargs="+", type=int, help="compute capabilities, such as 90")
    parser.add_argument("--only", nargs="+", choices=AREAS, default=AREAS)
    options = parser.parse_args()
    print(json.dumps({card: report(card, options.only) for card in options.cards}))
