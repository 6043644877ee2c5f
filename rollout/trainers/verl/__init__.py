"""A plugin for verl 0.9.1, which adds a gate to any of its trainer modes.

Read trainer.py first. Its episodes come from one of two agent loops: verl's own tool loop with the gate added
(tool_loop.py), or one of doomcut's environments (env_loop.py and env_rollouts.py).
"""
