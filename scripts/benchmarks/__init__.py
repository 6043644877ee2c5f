"""Benchmarks, each run as `python -m doomcut.scripts.benchmarks.NAME`."""
