"""Streams and batches through faults between hosts. `__main__.py` says how to run it."""
