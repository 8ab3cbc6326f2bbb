"""Where a request came from, for the logs, and its spans, for OpenTelemetry."""
