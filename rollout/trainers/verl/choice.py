"""`trainer.v1.trainer_mode=doomcut`, which stands for one of two trainers."""

# pyright: reportMissingImports=false

import logging
from functools import wraps
from typing import Any

import verl.utils.config as verl_config
from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.v1 import PPOTrainerSync, register_trainer

from .options import GATE, NAME, collector_config, has_tools

log = logging.getLogger(__name__)


def _check_that_the_gate_runs() -> None:
    """Under another trainer, verl's check of the config is our only sight of the job."""
    validate = verl_config.validate_config

    @wraps(validate)
    def checked(config: DictConfig, *arguments: Any, **options: Any) -> Any:
        chosen = OmegaConf.select(config, "trainer.v1.trainer_mode") == NAME
        if chosen and not OmegaConf.select(config, "trainer.use_v1", default=True):
            raise ValueError(
                f"trainer.v1.trainer_mode={NAME} needs trainer.use_v1=true: verl's legacy trainer would run "
                "without the gate"
            )
        if not chosen and any(OmegaConf.select(config, key) is not None for key in (NAME, GATE)):
            log.warning("The job has doomcut's settings but no gate: add trainer.v1.trainer_mode=%s", NAME)
        return validate(config, *arguments, **options)

    verl_config.validate_config = checked


_check_that_the_gate_runs()


@register_trainer(NAME)
class Choice(PPOTrainerSync):
    """It is never an instance: verl takes only a class, and calls it with the config."""

    def __new__(cls, config: DictConfig) -> PPOTrainerSync:
        # To import a trainer loads verl, which loads this module before that import has ended.
        from .tool_trainer import ToolTrainer
        from .trainer import Trainer

        if config.get(NAME) is None:
            return ToolTrainer(config)
        if collector_config(config).env_given:
            return Trainer(config)
        if has_tools(config):
            return ToolTrainer(config)
        log.warning(
            "+doomcut names no env and verl has no tools, so the data must be TextCraft tasks, as from "
            "`doomcut prepare tasks`. Say so with env.type=textcraft. To gate your own loop, remove +doomcut."
        )
        return Trainer(config)
