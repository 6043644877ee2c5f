"""Reads and checks the weights that a trainer sends: checkpoints, state dicts and LoRA adapters."""
