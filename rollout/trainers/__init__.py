"""The collector, batches and advantages for your own trainer. Importing this loads neither TRL nor verl."""

from .advantages import gae, grpo_advantages, learner_weights
from .batch import Batch, make_batch, micro_batches
from .collector import TrainingCollector

__all__ = [
    "Batch",
    "TrainingCollector",
    "gae",
    "grpo_advantages",
    "learner_weights",
    "make_batch",
    "micro_batches",
]
