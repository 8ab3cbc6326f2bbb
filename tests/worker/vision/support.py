import functools

from tailrace.worker.vision.vision import load_vision
from tests.support.vision import VisionOracle
from tests.worker.engine.support import open_model


class Sighted:
    """A vision checkpoint, with its oracle."""

    def __init__(self, folder):
        self.folder = folder
        self.checkpoint, self.backend = open_model(folder, "reference")

    @functools.cached_property
    def oracle(self):
        return VisionOracle(self.folder)

    def vision(self):
        """With empty caches."""
        return load_vision(self.checkpoint, self.backend, threads=1)
