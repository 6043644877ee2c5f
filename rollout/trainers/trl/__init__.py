"""A drop-in replacement for TRL's `GRPOTrainer`, with a gate.

trainer.py holds every override of TRL. It gets its episodes from own_loop.py or from collector_loop.py.
"""

from ....envs.extras import from_extra

with from_extra("trl"):
    from .trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
