"""What vLLM is started with."""

import os
from dataclasses import dataclass
from typing import Any, Self

import torch

from ...config import Config
from ...weights.files import Adapter
from .extension import OWNER, WorkerExtension

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""Those that vLLM can make room for."""


@dataclass(frozen=True)
class LoraRoom:
    """The adapters that an engine can take. vLLM fixes this at start-up, and it slows every pass."""

    rank: int = 0
    head: bool = False

    @classmethod
    def of(cls, rank: int | None, head: bool = False) -> Self:
        if rank and rank > _RANKS[-1]:
            raise ValueError(f"vLLM serves adapters up to the rank {_RANKS[-1]}, not {rank}")
        return cls(min(each for each in _RANKS if each >= rank) if rank else 0, head)

    def holding(self, adapter: Adapter) -> Self:
        head = any(name.endswith("lm_head") for name in adapter.factors)
        return self.of(max(self.rank, adapter.rank), self.head or head)


def engine_arguments(
    config: Config, model_path: str, layers: tuple[int, ...], share: float, room: LoraRoom | None = None
) -> dict[str, Any]:
    """`share` is the part of each of its GPUs that this engine may use."""
    on_gpu = torch.cuda.is_available()
    transfer = config.engine.weight_transfer
    defaults = {
        "max_model_len": config.limits.context_tokens,
        "max_num_seqs": config.workers.slots,
        "gpu_memory_utilization": config.engine.gpu_memory * share,
        "enable_prefix_caching": True,
        "enable_sleep_mode": on_gpu,
        "disable_log_stats": True,
        "trust_remote_code": config.model.trust_remote_code,
        "tokenizer": config.model.tokenizer,
        "language_model_only": True,  # a vision tower would take memory, and want a processor and a tokenizer
    }
    fixed = {
        "model": model_path,
        "dtype": config.model.dtype if on_gpu or config.model.dtype != "auto" else "float32",
        "tensor_parallel_size": config.workers.tensor_parallel,
        "distributed_executor_backend": "mp" if config.workers.tensor_parallel > 1 else "uni",
        "pipeline_parallel_size": 1,
        "data_parallel_size": 1,
        "speculative_config": None,
        "skip_tokenizer_init": config.sampling.constrain == "none",
        "structured_outputs_config": {"backend": "xgrammar"},
        "generation_config": "vllm",  # not the checkpoint's sampling defaults
        "logprobs_mode": "processed_logprobs",  # after temperature, top-k and top-p, as in the other engine
        "worker_extension_cls": f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
        "additional_config": {"doomcut_layers": list(layers)},  # part of the compile cache's key
        "weight_transfer_config": {"backend": transfer} if transfer else None,
    }
    taken = sorted(config.engine.options.keys() & fixed.keys())
    if taken:
        raise ValueError(
            f"engine.options.{taken[0]} cannot be set: doomcut needs it to be {fixed[taken[0]]!r}"
        )
    room = room or LoraRoom.of(config.engine.lora_rank)
    lora = {"enable_lora": True, "max_lora_rank": room.rank, "enable_lora_embedding_modules": room.head}
    return defaults | config.engine.options | fixed | (lora if room.rank else {})


def set_environment(config: Config) -> None:
    """vLLM reads these on import, and its processes inherit them. The user's own values stand."""
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # an engine's processes are all on one machine
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_MAX_STOP_TOKEN_IDS": str(2**16),  # a bare action ends at any token with a line break
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if config.engine.weight_transfer == "ipc":
        defaults["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # IPC handles come pickled, from our own driver
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
    os.environ[OWNER] = str(os.getpid())
