"""FlashInfer looks for compiled modules through a package of this name. Ours lie beside it.

It takes only those that suit the card, and compiles any other as usual.
"""

from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

__version__ = metadata.version("flashinfer-python")


def get_jit_cache_providers():
    return [
        SimpleNamespace(
            provider_id=folder.name,
            distribution="tailrace",
            version=__version__,
            jit_cache_dir=folder,
            cuda_architectures=[folder.name],
            modules=[module.name for module in folder.iterdir()],
        )
        for folder in Path(__file__).with_name("flashinfer-modules").glob("sm*")
    ]
