"""The torch back end: any device, any dtype. It defines what is right."""

from tailrace.kernels.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
