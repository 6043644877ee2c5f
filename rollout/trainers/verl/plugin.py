"""The entry point that verl loads in each of its processes. It registers the trainer and the agent loops."""

# pyright: reportMissingImports=false

import logging
from functools import wraps
from typing import Any

import verl.utils.config
from omegaconf import DictConfig

log = logging.getLogger(__name__)

try:
    from . import env_loop, settings, tool_loop, trainer  # noqa: F401
except Exception:
    # verl would say so only at the debug level, and fail much later on an unknown name.
    log.exception("doomcut's plugin for verl did not load")
    raise

_validate_config = verl.utils.config.validate_config


@wraps(_validate_config)
def validate_config(config: DictConfig, *args: Any, **kwargs: Any) -> Any:
    settings.check_trainer_mode(config)
    return _validate_config(config, *args, **kwargs)


# If a job picks another trainer by mistake, verl's check of its config is the only code of ours that runs.
verl.utils.config.validate_config = validate_config
