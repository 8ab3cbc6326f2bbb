"""Pictures, from their bytes to the embeddings that stand in a prompt."""

from tailrace.worker.vision.images import PictureError
from tailrace.worker.vision.vision import Vision, load_vision

__all__ = ["PictureError", "Vision", "load_vision"]
