"""The layers from which families are built, written over the kernel interface."""
