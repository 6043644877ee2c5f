"""A collection's running totals, and their way to W&B and to JSON lines. `keys.py` lists every metric."""
