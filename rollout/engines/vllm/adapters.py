"""Serving a LoRA adapter through vLLM's own LoRA."""

# pyright: reportMissingImports=false

import tempfile
from pathlib import Path
from typing import Any

from ...weights.files import Adapter, write_adapter


class AdapterSlot:
    """The one adapter that an engine's requests use. Change it only while the engine is paused."""

    def __init__(self, llm: Any) -> None:
        self.request: Any = None
        self._llm = llm
        self._count = 0
        self._folder = tempfile.TemporaryDirectory(prefix="doomcut-adapter-")
        """vLLM may read an adapter again at any time, and the trainer's files may be gone by then."""

    async def set(self, adapter: Adapter | None) -> None:
        from vllm.lora.request import LoRARequest

        old = self.request
        if old:
            self.request = None
            await self._llm.remove_lora(old.lora_int_id)
        if not (adapter and adapter.factors):
            return
        # The factors are written alone, since vLLM refuses an adapter that also holds whole tensors.
        write_adapter(adapter.factors, Path(self._folder.name))
        self._count += 1  # the name is part of the prefix cache's key
        request = LoRARequest(f"doomcut-{self._count}", self._count, self._folder.name)
        await self._llm.add_lora(request)
        unapplied = (await self._llm.collective_rpc("doomcut_unapplied", args=(self._count,)))[0]
        if unapplied:
            raise ValueError(
                f"vLLM cannot apply the adapter to {len(unapplied)} layers, such as {unapplied[0]}; "
                "leave them out of target_modules"
            )
        self.request = request

    def close(self) -> None:
        self._folder.cleanup()
