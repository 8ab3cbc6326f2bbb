"""What the fleet has done so far, for each model. Redis keeps it, so it outlives every process."""
