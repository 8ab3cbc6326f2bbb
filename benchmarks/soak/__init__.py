"""Steady mixed traffic for many minutes, to see whether memory stays flat."""
