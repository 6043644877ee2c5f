"""The choices that a calibration offers."""

from typing import Literal

Method = Literal["expected", "paper"]
"""`expected`: one threshold, by conformal risk control. `paper`: the published per-round search."""

Promise = Literal["new_tasks", "pool"]
"""What recall is promised for: tasks never seen, or fresh episodes from the same pool of tasks."""
