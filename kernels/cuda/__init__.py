"""The back end for NVIDIA GPUs: FlashInfer's kernels, ours in Triton, and CUDA graphs."""
