"""Calibration sets the threshold of [a scorer](scorers.md), the model that predicts failure, from episodes
that ran to their end. You choose the *recall*, the share of the would-be successes that are not aborted, and
calibration saves as many generated tokens as that allows. The result is a *cascade*: a scorer and its
threshold, saved in a file. `doomcut.calibration` loads neither torch nor Ray.

## How episodes are split

A run's labelled collection (its episodes without aborts) is split in three, without looking at outcomes:

- The **calibration part** (`calibration.calibrate_share`) sets the threshold.
- The **test part** (`calibration.test_share`) gives the figures in the run's closing table. None of its tasks
  is in the fit part.
- The **fit part**, which is the rest, fits the scorers. It chooses the layer, the regularisation and the
  scorer by five-fold cross-validation, grouped by task if there are at least five tasks.

The closing table also shows four simple rules at the same recall: a token cap, a turn cap, a limit on
repeated actions, and a limit on rejected, malformed and cut-off replies. [`doomcut evaluate`](evaluation.md)
repeats the comparison over many splits. Logs and tables of scores are split in two: half fits, and half
calibrates.

A collection with aborts hides outcomes, and is refused. A turn whose log-probabilities or activation are not
finite gets a warning and no score, so it cannot abort its episode. If more than 5% of the turns lack a layer
or the log-probabilities, no scorer reads that input.
"""

from .calibrate import calibrate
from .cascade import Cascade
from .methods.certified import Certificate
from .planning import tasks_needed
from .reading import read_scores
from .replay import Replay
from .table import ScoreTable

__all__ = ["Cascade", "Certificate", "Replay", "ScoreTable", "calibrate", "read_scores", "tasks_needed"]
