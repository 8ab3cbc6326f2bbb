"""The native CPU back end: C++ kernels over packed weights, with float32 activations.

Importing this package raises ImportError if the extension was not built.
"""

from tailrace.kernels.native.backend import CpuBackend, instruction_sets

__all__ = ["CpuBackend", "instruction_sets"]
