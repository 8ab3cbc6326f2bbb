"""Runs an architecture that has no native file through transformers' own model code.

Importing transformers takes seconds, so the rest of the worker imports this package on demand.
"""
