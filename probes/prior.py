"""Holds what `combined` believes before it has seen a job's episodes.

The prior is a weight for each standardised input. An input that is one standard deviation above the job's
own mean says much the same in every job, whatever its unit, and no outcome is needed to find that mean.
`python -m benchmarks prior` fits the weights that are shipped in prior.json.
"""

from functools import cache
from importlib import resources

from pydantic import BaseModel, FiniteFloat


class Prior(BaseModel, frozen=True):
    """The weights of the two linear models, by the input's name. An input that is not named has 0."""

    failure_logit: dict[str, FiniteFloat] = {}
    log_remaining: dict[str, FiniteFloat] = {}


@cache
def shipped_prior() -> Prior:
    return Prior.model_validate_json(resources.files("doomcut.probes").joinpath("prior.json").read_bytes())
