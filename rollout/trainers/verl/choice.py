"""`trainer.v1.trainer_mode=doomcut`, which stands for one of two trainers."""

# pyright: reportMissingImports=false

import logging

from omegaconf import DictConfig
from verl.trainer.ppo.v1 import PPOTrainerSync, register_trainer

from .options import NAME, collector_config, has_tools

log = logging.getLogger(__name__)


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
