"""`GET /metrics`: the whole fleet's figures, and a few of this gateway's own."""
