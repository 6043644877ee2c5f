"""doomcut's part of vLLM's worker process, loaded as its `worker_extension_cls`."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ...weights.files import Adapter, read_checkpoint
from ..devices import gpu_identity
from .fetcher import serve
from .tap import Tap, install

OWNER = "DOOMCUT_ENGINE_OWNER"
"""The id of the process that started the engine. In vLLM's config, it would spoil the compile cache."""


class WorkerExtension:
    """vLLM mixes this into its worker class, and routes `collective_rpc` calls to its methods."""

    def init_worker_extension(self: Any) -> None:
        """Called once the runner exists, and before the model is loaded, compiled or captured."""
        end_with(int(os.environ[OWNER]))
        self.doomcut_tap = Tap()
        layers = self.vllm_config.additional_config["doomcut_layers"]
        if layers:
            depth = self.vllm_config.model_config.get_total_num_hidden_layers()
            install(self.model_runner, self.doomcut_tap, layers, depth, records=self.rank == 0)

    def doomcut_problem(self: Any) -> str | None:
        return self.doomcut_tap.problem

    def doomcut_serve(self: Any) -> bytes | None:
        return serve(self.doomcut_tap) if self.rank == 0 else None

    def doomcut_held(self: Any) -> int:
        return len(self.doomcut_tap.trails)

    def doomcut_graph_mode(self: Any) -> str:
        """Return the graph mode in use. An attention backend may have lowered the one that was asked for."""
        compilation = self.vllm_config.compilation_config
        if compilation.cudagraph_mode:
            return compilation.cudagraph_mode.name.lower()
        return "compiled" if compilation.mode else "eager"

    def doomcut_gpu(self: Any) -> str | None:
        return gpu_identity()

    def doomcut_memory(self: Any) -> list[int] | None:
        """The bytes that it asked of its GPU, and those that were free when it started."""
        snapshot = getattr(self, "init_snapshot", None)
        return [int(self.requested_memory), int(snapshot.free_memory)] if snapshot else None

    def doomcut_load(self: Any, checkpoint: str, adapter: str | None) -> None:
        replaced = Adapter(Path(adapter)).whole if adapter else {}
        self.reload_weights(weights_iterator=read_checkpoint(checkpoint, replaced))

    def doomcut_unapplied(self: Any, number: int) -> list[str]:
        """The layers of an adapter that match none of the model's. vLLM leaves them out without a word."""
        manager = self.model_runner.lora_manager._adapter_manager
        adapter = manager.get_adapter(number)
        applied = {id(manager._get_lora_layer_weights(adapter, name)) for name in manager.modules}
        return [name for name, factors in adapter.loras.items() if id(factors) not in applied]


def end_with(owner_id: int) -> None:
    """If the owner is killed, vLLM's processes would live on, and keep the GPU from its successor."""
    owner = psutil.Process(owner_id)
    own = psutil.Process()
    ancestors = own.parents()
    between = ancestors[: ancestors.index(owner)] if owner in ancestors else []

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        for process in (*between, own):  # under tensor parallelism, the engine's core is between
            with suppress(psutil.NoSuchProcess):
                process.kill()

    threading.Thread(target=watch, name="doomcut-owner", daemon=True).start()
