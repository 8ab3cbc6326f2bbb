"""A GPU that computes nothing and only takes time, and a worker on it."""
