"""TRL's `GRPOTrainer` with a gate: in TRL's own tool loop, or, given `doomcut=`, through our collector."""

from typing import Any

from ...config.files import ConfigSource
from ...gating.adapting import GateSource, as_gate
from .base import FOLDER, GRPOConfig, Rows, check_hooks
from .collecting import Collecting, environment
from .own_loop import OwnLoop

__all__ = ["FOLDER", "GRPOTrainer", "Rows", "environment"]


class GRPOTrainer(Collecting, OwnLoop):
    """Takes TRL's arguments, and at most one of two more.

    `gate` is a `Gate`, a mapping of its settings, or the path of a saved one; by default it is `Gate()`. TRL
    then runs the episodes as usual, and the gate may abort them between tool calls.

    `doomcut` is a config, which needs no `model.name`. Our collector then runs the episodes. Each row of a
    data set names a task, in the column `task`, and without `train_dataset` the tasks are the config's. Any
    `reward_funcs` are added to the environment's reward.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        *others: Any,
        doomcut: ConfigSource | None = None,
        gate: GateSource = None,
        **options: Any,
    ) -> None:
        check_hooks()
        given = model, reward_funcs, args, train_dataset, *others
        if doomcut is None:
            self._init_own_loop(as_gate(gate), *given, **options)
        elif gate is None:
            self._init_collecting(doomcut, *given, **options)
        else:
            raise ValueError("pass gate= or doomcut=, and not both: a config holds its own gate's settings")
