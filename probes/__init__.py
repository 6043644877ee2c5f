"""Scorers predict, after each turn of an episode, the chance that the episode will fail.

- `features` and `history` hold what a scorer reads, and `rows` holds the same for many episodes at once.
- `combined` is doomcut's scorer, and `scorer` is the form in which any scorer is stored.
- `fit_combined`, `fit_probe` and `fit_stack` fit them. Only these three need scikit-learn.
"""

from .scorer import Scorer, ScorerKind

__all__ = ["Scorer", "ScorerKind"]
