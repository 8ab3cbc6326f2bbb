"""The operator's view of a cell: one snapshot of it, draining a worker, and the dead letters."""
