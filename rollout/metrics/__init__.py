"""These are all the keys that doomcut logs, to W&B, `metrics.jsonl` and `summary.json`, or returns from a
`metrics()` method. The gate *flags* an episode that looks doomed, and then *aborts* it, unless a random draw
makes it an *audit*, which runs on to show what aborts cost. *Recall* is the share of would-be successes that
are kept.

- A key with `estimated` in it rests on audits, or on [the cost of a token](#the-cost-of-a-token). `_low` and
  `_high` bound its 95% interval. A value that cannot be given yet is None.
- The collector, a `Gate` and the proxy give totals since their start. A `Gate` has only the keys marked (G),
  and the proxy adds its own to those.
- *In a trainer* means `TrainingCollector`, or TRL or verl running a doomcut config. These give the
  collector's keys for the last batch, without `slots/`, `saved/`, `audits/` and `recall/`, and the whole
  run's under `total/`. With their own rollout loop, TRL and verl log a `Gate`'s keys, as verifiers does
  without `payoff/`.
- Under TRL and verl, keys start with `doomcut/`. While `doomcut run` collects episodes to calibrate on, they
  start with `labelled/`.
"""

from .meter import Meter, Metrics

__all__ = ["Meter", "Metrics"]
