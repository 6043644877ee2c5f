"""The `doomcut` command, and the pipeline behind it."""
