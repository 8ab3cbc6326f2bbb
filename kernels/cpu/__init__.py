"""The `native` back end: C++ kernels over packed weights, with float32 activations."""
