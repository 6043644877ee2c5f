"""Drop-in replacements for TRL's `GRPOTrainer` and `AsyncGRPOTrainer`, with a gate.

trainer.py is the first. It gets its episodes from own_loop.py or from collector_loop.py. async_trainer.py is
the second, and its gate runs in async_loop.py.
"""

from ....envs.extras import from_extra

with from_extra("trl"):
    from .async_trainer import AsyncGRPOTrainer
    from .trainer import GRPOTrainer

__all__ = ["AsyncGRPOTrainer", "GRPOTrainer"]
