"""Constrained decoding: JSON Schemas, tools and patterns as llguidance grammars."""
