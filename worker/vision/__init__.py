"""Images, from their bytes to the embeddings that stand in a prompt."""

from tailrace.worker.vision.images import ImageError
from tailrace.worker.vision.vision import Vision, load_vision

__all__ = ["ImageError", "Vision", "load_vision"]
