"""`tailrace serve`, and the supervised processes that other commands also start."""
