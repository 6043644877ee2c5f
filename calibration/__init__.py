"""Calibration sets a scorer's threshold from finished episodes, so that aborts keep a chosen recall.

Read table.py (the data), calibrate.py (the procedure) and cascade.py (the result) first. trials.py repeats
the procedure over many splits, for `doomcut evaluate`. This package loads neither torch nor Ray.
"""

from .calibrate import calibrate
from .cascade import Cascade
from .methods.certified import Certificate
from .planning import tasks_needed
from .reading import read_scores
from .replay import Replay
from .table import ScoreTable

__all__ = ["Cascade", "Certificate", "Replay", "ScoreTable", "calibrate", "read_scores", "tasks_needed"]
