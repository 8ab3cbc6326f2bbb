"""The operator's view of a cell: a snapshot of its fleet, and its dead letters."""
