"""Forecasts, from logs, what an online gate would do to a training run.

`steps` lays the logs out as a run, and `simulation` and `wording` make that run longer. `rules` applies the
real gate and the simple rules to it, `figures` compares each with plain RLOO, and `forecast` joins these.
"""

from .forecast import forecast_training

__all__ = ["forecast_training"]
