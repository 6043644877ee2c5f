"""The entry point that verl loads in each of its processes. It adds the gate and the agent loops."""

# pyright: reportMissingImports=false

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

import verl.trainer.ppo.v1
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
_get_trainer_cls = verl.trainer.ppo.v1.get_trainer_cls


@wraps(_get_trainer_cls)
def get_trainer_cls(name: str) -> Callable[..., Any]:
    """verl chooses its trainer by the mode's name alone, so only the later call can see our settings."""
    plain = _get_trainer_cls("sync" if name == settings.NAME else name)

    def make(config: DictConfig) -> Any:
        kind = trainer.with_gate(plain) if settings.asks_for_gate(config) else plain
        return kind(config=config)

    return make


@wraps(_validate_config)
def validate_config(config: DictConfig, *args: Any, **kwargs: Any) -> Any:
    settings.check_trainer_mode(config)
    return _validate_config(config, *args, **kwargs)


verl.trainer.ppo.v1.get_trainer_cls = get_trainer_cls
# If a job picks the legacy trainer, verl's check of its config is the only code of ours that runs.
verl.utils.config.validate_config = validate_config
