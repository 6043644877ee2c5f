"""doomcut's `GRPOTrainer` takes the place of TRL's, and needs the extra `trl`. Its [gate](gate.md) *aborts*
episodes that look doomed, lets a random few of them run on as *audits*, and uses those to
[keep the gradient unbiased](advantages.md). [The tutorial](../tutorials/trl.md) converts a script step by
step.

It is tested with TRL 1.20 on a CPU. It has never run on a GPU, with a real vLLM, with images, or under FSDP
or DeepSpeed. `AsyncGRPOTrainer` is not covered.
"""

from typing import Any

from ...config.files import ConfigSource
from ...gating.adapting import GateSource, as_gate
from .base import FOLDER, GRPOConfig, Rows, check_hooks
from .collecting import Collecting, environment
from .own_loop import OwnLoop

__all__ = ["FOLDER", "GRPOTrainer", "Rows", "environment"]


class GRPOTrainer(Collecting, OwnLoop):
    """TRL's trainer with a gate. It takes TRL's arguments, and at most one of these two:

    - `gate` is a `doomcut.Gate`, a dict of [its settings](gate.md#settings), or the path of a saved gate. By
      default it is `Gate()`. TRL runs the episodes as usual, with no config file and no Ray. A saved gate
      keeps its `mode`, so after a shadow run pass `{"path": folder, "mode": "abort"}`.
    - `doomcut` is [a config](settings.md), which needs no `model.name`. doomcut's collector then runs the
      episodes, in the config's environment.

    `trainer.gate` returns the gate. Each checkpoint holds it in `doomcut/`, and `resume_from_checkpoint`
    restores it. You may then change `mode`, but not `recall`, `success_at`, `guarantee` or `delta`.

    [Its metrics](metrics.md) go to the trainer's log under `doomcut/`. TRL's `reward`, `reward_std` and
    `rewards/...` become estimates for a batch without aborts. `entropy`, `clip_ratio/...` and `sampling/...`
    leave out [the turns that the learner skips](advantages.md#a-learner-that-skips), and those with no
    advantage at an episode's end. TRL's other figures describe what was generated. Evaluation is never gated,
    fitted on or counted.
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
