"""TRITON_CACHE_MANAGER names the class here, since a volume hides what an image has in /cache."""

from pathlib import Path

from triton.runtime.cache import FileCacheManager


class CompiledFirst(FileCacheManager):
    """Triton's cache, behind the kernels that lie beside this file, which are only read."""

    def get_group(self, filename):
        folder = Path(__file__).with_name("triton-kernels") / self.key
        if (folder / f"__grp__{filename}").exists():
            return {path.name: str(path) for path in folder.glob(f"{Path(filename).stem}.*")}
        return super().get_group(filename)
