"""After each turn, a *scorer* predicts the chance that the episode will fail. Its threshold is then
[calibrated](calibration.md) to keep a target *recall*, the share of the would-be successes that are not
aborted. So a poor scorer costs savings, not recall.

| Scorer | What it reads |
|---|---|
| `combined` | Behaviour, text, the task's history, and a probe if that helps |
| `behaviour` | Log-probabilities, lengths, errors, retries and repeated actions |
| `probe` | One of the policy's hidden states (an *activation*) |
| `both` | The features of `behaviour`, and the probe's out-of-fold score |
| `stack` | The probe's score and four counts, [as published](calibration.md#the-published-method) |
| A judge | The episode, through a second language model |

`combined` is the default for logs, for `Gate` and in training. For a collector's run, the default `auto`
picks among `probe`, `behaviour` and `both` by cross-validation, because those cascades (calibrated scorers,
saved in a file) also work with `Scorer.score` and `Cascade.watch`, which take no text. To get `combined`
there, set `probes.scorer=combined` or pass `--scorer combined`.

`probe`, `behaviour` and `both` fit a logistic model for each of the first six turns that has enough data.
Later turns share one.
"""

from .features import BEHAVIOUR_FEATURES, Behaviour
from .scorer import Scorer
from .types import Rounds, ScorerKind

__all__ = ["BEHAVIOUR_FEATURES", "Behaviour", "Rounds", "Scorer", "ScorerKind"]
