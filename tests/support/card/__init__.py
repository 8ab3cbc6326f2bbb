"""Checks a real card, for `make test-gpu` and the bundle's `run.sh`, and writes reports to send."""
