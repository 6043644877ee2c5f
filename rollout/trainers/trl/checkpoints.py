"""Keeps the gate in the checkpoints of TRL's trainers."""

import logging
from abc import abstractmethod
from pathlib import Path
from typing import Any

from transformers import Trainer

from ...gating import Gate
from .ranks import Ranks

log = logging.getLogger(__name__)

GATE_FOLDER = "doomcut"


class GateCheckpoints(Trainer):
    """It goes before TRL's trainer among the bases of ours. Only rank 0 saves and restores."""

    _ranks: Ranks

    @abstractmethod
    def _save_gate(self, folder: Path) -> None: ...

    @abstractmethod
    def _restore_gate(self, folder: Path) -> None: ...

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # The gate is written first, since TRL may push the checkpoint to the Hub before `on_save` is called.
        if self._ranks.is_main:
            checkpoint = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            self._save_gate(checkpoint / GATE_FOLDER)
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        # No callback is told which checkpoint a run resumes from.
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self._ranks.on_main(lambda: self._resume(Path(checkpoint)))

    def _resume(self, checkpoint: Path) -> None:
        if (checkpoint / GATE_FOLDER).is_dir():
            self._restore_gate(checkpoint / GATE_FOLDER)
        else:
            log.warning("%s was not saved with doomcut, so the gate starts afresh", checkpoint)


def restore_if_alike(gate: Gate, folder: Path) -> None:
    if (Gate.load(folder).cascade is None) != (gate.cascade is None):
        log.warning("The gate in %s is ignored: of it and the given gate, only one is frozen", folder)
    else:
        gate.restore(folder)
