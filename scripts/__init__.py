"""The `doomcut` command, the pipeline behind it, and the benchmarks."""
