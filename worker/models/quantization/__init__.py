"""Reads quantised checkpoints into the packings of `kernels.packed`, and rounds nothing."""
