"""The base class of every section of a config."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A part of the config. It cannot be changed, and it refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)
