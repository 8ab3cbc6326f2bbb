"""Serving a request: submitting its job, and relaying, resuming and storing its reply."""
