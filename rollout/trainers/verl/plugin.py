"""The entry point that verl loads in each of its processes. It adds the gate and the agent loops."""

# pyright: reportMissingImports=false

import logging
from functools import wraps
from typing import Any

import verl.utils.config
from omegaconf import DictConfig
from verl.trainer.ppo.v1 import PPOTrainer, PPOTrainerSync, register_trainer

log = logging.getLogger(__name__)

try:
    from . import env_loop, settings, tool_loop, trainer  # noqa: F401
except Exception:
    # verl would say so only at the debug level, and fail much later on an unknown name.
    log.exception("doomcut's plugin for verl did not load")
    raise

_validate_config = verl.utils.config.validate_config


def new_trainer(kind: type, config: object = None, *_: Any, **__: Any) -> Any:
    """Make a trainer of verl's class or a user's, in its gated form if its config asks for a gate."""
    asks_for_gate = isinstance(config, DictConfig) and settings.asks_for_gate(config)
    if asks_for_gate and not issubclass(kind, trainer.GatedTrainer):
        kind = trainer.with_gate(kind)
    return object.__new__(kind)


@wraps(_validate_config)
def validate_config(config: DictConfig, *args: Any, **kwargs: Any) -> Any:
    settings.check_trainer_mode(config)
    return _validate_config(config, *args, **kwargs)


# verl chooses a trainer's class by the mode's name alone, so our settings are first seen when it is called.
PPOTrainer.__new__ = staticmethod(new_trainer)
register_trainer(settings.NAME)(PPOTrainerSync)
# If a job picks the legacy trainer, verl's check of its config is the only code of ours that runs.
verl.utils.config.validate_config = validate_config
