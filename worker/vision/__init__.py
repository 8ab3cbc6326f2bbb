"""Pictures, from their bytes to the embeddings that stand in a prompt."""

from tailrace.worker.vision.decoding import PictureError
from tailrace.worker.vision.towers import load_vision
from tailrace.worker.vision.vision import Vision

__all__ = ["PictureError", "Vision", "load_vision"]
