"""Gives verifiers and prime-rl the gate as a stop condition, `doomcut.verifiers:stop(...)`."""
