"""Forecasts, from logs, what an online gate would do to a training run.

`steps` lays the logs out as a run, and `simulation` makes that run longer, with `rewards` and `wording`.
`rules` applies the real gate and the simple rules to it, `figures` compares each with plain RLOO, and
`forecast` joins these.
"""

from .forecast import forecast_training

__all__ = ["forecast_training"]
