"""`doomcut.rollout.trainers` is for a trainer of your own that takes its episodes from
[the collector](collector.md). An [online gate](gate.md#online-and-frozen-gates) *flags* the episodes that
look doomed and *aborts* most of them. The rest run on as *audits*, which
[keep the gradient unbiased](advantages.md).

`examples/ppo.py` is a whole PPO trainer that runs on a CPU. None of this has run on a GPU. For experiments,
`python -m benchmarks.small_policy small-policy` trains a tiny TextCraft policy, which the config
`small-policy` runs. Importing this package loads neither [TRL](trl.md) nor [verl](verl.md).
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
