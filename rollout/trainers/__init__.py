"""Training with aborts: batches, unbiased advantages, and a gate that keeps up with the policy.

The modules `trl` and `verl` plug these into those trainers. Importing this package loads neither.
"""

from .advantages import gae, grpo_advantages, learner_weights
from .batch import Batch, make_batch, micro_batches
from .collector import TrainingCollector
from .online_gate import OnlineGate

__all__ = [
    "Batch",
    "OnlineGate",
    "TrainingCollector",
    "gae",
    "grpo_advantages",
    "learner_weights",
    "make_batch",
    "micro_batches",
]
