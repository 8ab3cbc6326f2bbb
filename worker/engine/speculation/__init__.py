"""Speculative decoding: a step also computes guessed tokens, and keeps the right ones."""
