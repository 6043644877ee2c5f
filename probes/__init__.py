"""Scorers that predict an episode's failure from its activation, its behaviour, or both."""

from .features import BEHAVIOUR_FEATURES, Behaviour
from .scorer import Scorer
from .types import Rounds, ScorerKind

__all__ = ["BEHAVIOUR_FEATURES", "Behaviour", "Rounds", "Scorer", "ScorerKind"]
