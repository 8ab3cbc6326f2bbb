"""Qwen's RoPE for images, in which each pair of a head follows time, the row or the column."""

from tailrace.kernels.interface.backend import AXES
from tailrace.worker.models.config.model import REMEDY, ModelConfig
from tailrace.worker.utils.files import convert


def interleaved_axes(config: ModelConfig, default: tuple[int, int, int]) -> list[int]:
    """Pairs take the axes in turn. Those left over when an axis has its share follow time."""
    section = config.rope_parameters.get("mrope_section") or default
    shares = convert(section, tuple[int, int, int], "The model's mrope_section", REMEDY)
    turns = (divmod(pair, AXES) for pair in range(config.rope.width(config.head_width) // 2))
    return [axis if turn < shares[axis] else 0 for turn, axis in turns]
