"""One module for each group of URLs. Those that make jobs are in `apis/table.py` instead."""
