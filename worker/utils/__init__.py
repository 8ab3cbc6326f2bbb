"""Small tools that any part of the worker may use."""
