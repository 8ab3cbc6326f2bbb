"""Reads quantized checkpoints into the kernels' `Packed` matrices, and rounds nothing."""
