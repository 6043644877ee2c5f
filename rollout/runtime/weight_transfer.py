"""Weights from the trainer's GPU straight into vLLM's, by vLLM's own NCCL or IPC transfer."""

# pyright: reportMissingImports=false

import base64
import pickle
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from ray.util import get_node_ip_address
from torch import Tensor
from vllm.distributed.weight_transfer import ParamMeta, WeightSource, WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo, IPCTrainerWeightTransferEngine
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo
from vllm.utils.network_utils import get_open_port

from ..config import Config
from ..engines.devices import gpu_identity
from .placement import check_transfer
from .plan import Plan
from .worker_pool import WorkerPool


class _Tensors(WeightSource):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self._tensors.items()]

    def iter_full(self) -> Iterator[tuple[str, Tensor]]:
        device = torch.accelerator.current_accelerator(check_available=True)
        return ((name, tensor.to(device)) for name, tensor in self._tensors.items())


class SoleSender(IPCTrainerWeightTransferEngine):
    """vLLM's waits for every rank of the trainer's process group, but one rank alone owns the collector."""

    def _all_gather_and_merge_handles(self, handles: list[Any]) -> list[Any]:
        return handles

    @staticmethod
    def _barrier() -> None:
        pass


class WeightTransfer:
    """The trainer's end. Its other methods are the client that vLLM's sender drives the workers through."""

    def __init__(self, config: Config, pool: WorkerPool) -> None:
        self._config = config
        self._pool = pool
        self._sender: Any = None

    def check_gpus(self, plan: Plan) -> None:
        gpus = self._pool.call("finding the workers' GPUs", "gpus", plan)
        check_transfer(self._config, gpu_identity(), [gpu for own in gpus for gpu in own])

    def send(self, tensors: dict[str, Tensor]) -> None:
        source = _Tensors(tensors)
        try:
            self._sender = self._sender or self._meet(source)
            self._sender.source = source
            self._sender.send_weights()
            self._sender.source = None  # or a gathered state dict would stay in memory
        except BaseException:
            self._sender = None
            raise

    def close(self) -> None:
        if self._sender:
            self._sender.shutdown()
            self._sender = None

    def _meet(self, source: _Tensors) -> Any:
        if self._config.engine.weight_transfer == "ipc":
            for name in ("_all_gather_and_merge_handles", "_barrier"):
                if not hasattr(IPCTrainerWeightTransferEngine, name):
                    raise RuntimeError(f"vLLM's IPC sender has no {name}; unset engine.weight_transfer")
            return SoleSender.trainer_init(IPCTrainerInitInfo(rank=0), client=self, source=source)
        workers = self._config.workers
        ranks = 1 + workers.count * workers.tensor_parallel
        meeting = NCCLTrainerInitInfo(get_node_ip_address(), get_open_port(), ranks, rank=0)
        return WeightTransferTrainerFactory.trainer_init(meeting, client=self, source=source)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        def of_worker(index: int) -> dict[str, Any]:
            """Each vLLM numbers its ranks from 0, so each needs an offset of its own in the NCCL group."""
            if "rank_offset" not in init_info:
                return init_info
            return init_info | {
                "rank_offset": init_info["rank_offset"] + index * self._config.workers.tensor_parallel
            }

        calls = [
            (worker, "init_weight_transfer_engine", {"init_info": of_worker(index)})
            for index, worker in enumerate(self._pool.workers)
        ]
        self._pool.call_each("joining the weight transfer", "transfer", calls)

    def start_weight_update(self) -> None:
        self._call("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        if "ipc_handles" in update_info:  # vLLM's channel to its workers cannot carry them as they are
            pickled = base64.b64encode(pickle.dumps(update_info["ipc_handles"])).decode()
            update_info = update_info | {"ipc_handles": None, "ipc_handles_pickled": pickled}
        self._call("update_weights", update_info=update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._call("finish_weight_update")

    def _call(self, method: str, **arguments: Any) -> None:
        self._pool.call("the weight transfer", "transfer", method, arguments)
