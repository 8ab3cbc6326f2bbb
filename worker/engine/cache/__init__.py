"""The KV cache and recurrent state: who holds which blocks, and what is kept for reuse."""
