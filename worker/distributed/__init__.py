"""One model in several processes. Rank 0 is the worker, and the others run what it runs."""
