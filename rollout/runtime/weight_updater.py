"""Brings a trainer's weights to the workers: as a folder, or from GPU to GPU."""

import logging
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from ..config import Config
from ..weights.files import Adapter
from ..weights.sources import WeightChecker, WeightSource
from .plan import Plan, Weights
from .worker_pool import WorkerPool

if TYPE_CHECKING:
    from .weight_transfer import WeightTransfer

log = logging.getLogger(__name__)


class WeightUpdater:
    def __init__(
        self, config: Config, pool: WorkerPool, model_path: str, prepare: Callable[[Plan], None]
    ) -> None:
        """`prepare` has every worker follow a plan."""
        self._config = config
        self._pool = pool
        self._prepare = prepare
        self._quantises = config.engine.options.get("quantization")
        self._checker = WeightChecker(model_path, **config.model.loading)
        self._transfer: WeightTransfer | None = None
        self._kept: tempfile.TemporaryDirectory[str] | None = None
        """The latest weights' files, which a restarted worker would need."""

    def update(self, source: WeightSource, plan: Plan, asleep: bool) -> Plan:
        """The plan with the new weights. If this raises, workers go back to those of the old plan."""
        weights = Weights(plan.weights.version + 1, uuid.uuid4().hex)
        tensors = self._checker.tensors(source) if self._config.engine.weight_transfer else None
        if tensors:
            if asleep:
                raise RuntimeError("a transfer between GPUs needs the workers awake; call wake() first")
            self._send(tensors, plan, weights.key)
            self._keep(None)
            self._warn_of_rounding()
            return replace(plan, weights=replace(weights, transferred=True))
        scratch = tempfile.TemporaryDirectory(prefix="doomcut-weights-")
        try:
            folder, is_adapter = self._checker.folder(source, Path(scratch.name))
            weights = replace(weights, folder=self._pool.deliver(folder), is_adapter=is_adapter)
            if is_adapter:
                weights = replace(weights, lora_rank=Adapter(folder).rank)
            else:
                self._warn_of_rounding()
            plan = replace(plan, weights=weights)
            if not asleep:
                self._prepare(plan)
        except BaseException:
            scratch.cleanup()
            raise
        self._keep(scratch)
        return plan

    def close(self) -> None:
        self._keep(None)
        if self._transfer:
            self._transfer.close()

    def _send(self, tensors: dict[str, Tensor], plan: Plan, key: str) -> None:
        from .weight_transfer import WeightTransfer

        self._transfer = self._transfer or WeightTransfer(self._config, self._pool)
        self._transfer.check_gpus(plan)
        if any(self._pool.call("pausing for the weights", "begin_transfer", plan)):
            self._transfer.close()
        self._transfer.send(tensors)
        self._pool.call("resuming after the weights", "end_transfer", key)

    def _warn_of_rounding(self) -> None:
        kind = self._quantises
        if kind:
            self._quantises = None
            log.warning(
                "vLLM quantises each update to %s, which rounds away small changes. Watch "
                "sampler/logprob_gap, or train an adapter, which is not quantised.",
                kind,
            )

    def _keep(self, scratch: tempfile.TemporaryDirectory[str] | None) -> None:
        if self._kept:
            self._kept.cleanup()
        self._kept = scratch
