"""Learns what a chat template can take, and fits each conversation to it."""
