"""Seeded fuzzers. The tests run each briefly, and `make fuzz` for longer."""
