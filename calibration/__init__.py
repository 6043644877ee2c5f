"""From tables of scores to cascades that keep a promised share of the successes. No torch, no Ray."""

from .calibrate import calibrate
from .cascade import Cascade
from .methods.certified import Certificate
from .planning import tasks_needed
from .reading import read_scores
from .replay import Replay
from .table import ScoreTable

__all__ = ["Cascade", "Certificate", "Replay", "ScoreTable", "calibrate", "read_scores", "tasks_needed"]
