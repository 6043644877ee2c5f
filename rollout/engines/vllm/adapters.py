"""Serving a LoRA adapter through vLLM's own LoRA."""

# pyright: reportMissingImports=false

import json
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from ...weights.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter


class AdapterSlot:
    """The one adapter that an engine's requests use. Change it only while the engine is paused."""

    def __init__(self, llm: Any) -> None:
        self.request: Any = None
        self._llm, self._count = llm, 0
        self._folder = tempfile.TemporaryDirectory(prefix="doomcut-adapter-")
        """vLLM may read an adapter again at any time, and the trainer's files may be gone by then."""

    async def set(self, adapter: Adapter | None) -> None:
        from vllm.lora.request import LoRARequest

        if old := self.request:
            self.request = None
            await self._llm.remove_lora(old.lora_int_id)
        if not (adapter and adapter.factors):
            return
        self._write(adapter, Path(self._folder.name))
        self._count += 1  # the name is part of the prefix cache's key
        request = LoRARequest(f"doomcut-{self._count}", self._count, self._folder.name)
        await self._llm.add_lora(request)
        if unapplied := (await self._llm.collective_rpc("doomcut_unapplied", args=(self._count,)))[0]:
            raise ValueError(
                f"vLLM cannot apply the adapter to {len(unapplied)} layers, such as {unapplied[0]}; "
                "leave them out of target_modules"
            )
        self.request = request

    def close(self) -> None:
        self._folder.cleanup()

    @staticmethod
    def _write(adapter: Adapter, folder: Path) -> None:
        """The factors alone, already scaled, since vLLM refuses an adapter that also holds whole tensors."""
        tensors = {
            f"base_model.model.{name}.lora_{letter}.weight": factor.contiguous()
            for name, factors in adapter.factors.items()
            for letter, factor in zip("AB", factors, strict=True)
        }
        save_file(tensors, folder / ADAPTER_WEIGHTS)
        settings = {"r": adapter.rank, "lora_alpha": adapter.rank, "target_modules": list(adapter.factors)}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(settings))
