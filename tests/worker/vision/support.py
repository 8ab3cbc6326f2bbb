import functools

from tailrace.kernels.select import select_backend
from tailrace.worker.models.checkpoint import Checkpoint
from tailrace.worker.vision import load_vision
from tests.support.vision import VisionOracle


class Sighted:
    """A vision checkpoint, with its oracle."""

    def __init__(self, folder, kernels="reference"):
        self.folder = folder
        self.checkpoint = Checkpoint.open(str(folder))
        self.backend = select_backend(
            device="cpu",
            dtype="float32",
            kernels=kernels,
            threads=1,
            stored_dtype=self.checkpoint.dtype,
            shapes=self.checkpoint.shapes,
        )

    @functools.cached_property
    def oracle(self):
        return VisionOracle(self.folder)

    def vision(self):
        """With empty caches."""
        return load_vision(self.checkpoint, self.backend, threads=1)
