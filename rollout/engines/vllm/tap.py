"""The tap inside vLLM's worker process.

It turns on the auxiliary hidden-state output that EAGLE-3 uses, so an activation is an ordinary output of the
compiled graph: a forward hook would be lost when a CUDA graph is replayed. After each pass, the rows that are
sampled from are copied to the host without waiting. A request's tokens leave the device after that copy, so a
fetch finds it complete, and never has to synchronise the device.
"""

# pyright: reportMissingImports=false

import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

KEPT_STEPS = 4
"""Async scheduling runs a step past a request's last token, so its latest state is not the one wanted."""

_RUNNER_PARTS = (
    "load_model",
    "sample_tokens",
    "req_states",
    "execute_model_state",
    "use_aux_hidden_state_outputs",
)


def request_name(number: int, layers: tuple[int, ...], pauses: range = range(0)) -> str:
    """The id is the one thing that reaches the runner with each request, so it carries what to record.

    `pauses` are the positions inside the reply whose states are wanted too.
    """
    return f"doomcut:{number}:{','.join(map(str, layers))}:{pauses.start},{pauses.stop},{pauses.step}:"


@dataclass
class _Trail:
    layers: tuple[int, ...]
    pauses: range
    steps: deque[tuple[int, dict[int, Tensor], int]] = field(default_factory=lambda: deque(maxlen=KEPT_STEPS))
    """(position, that pass's states by layer, row)."""
    held: dict[int, tuple[int, dict[int, Tensor], int]] = field(default_factory=dict)
    """Those at the pauses, until they are fetched. vLLM runs on meanwhile."""


class Tap:
    def __init__(self) -> None:
        self.trails: dict[int, _Trail] = {}
        self.problem: str | None = None
        """Why it could not be installed. Raised here, that would reach the user only as a dead process."""
        self._lock = threading.Lock()
        """Fetches come on a thread of their own."""
        self._issued = 0
        self._open: set[int] = set()

    def record(self, names: list[str], positions: list[int], rows: Tensor, states: dict[int, Tensor]) -> None:
        """`rows` picks each request's last token from the `[tokens, width]` states."""
        copied: dict[int, Tensor] = {}
        layers: set[int] = set()
        with self._lock:
            for row, (name, position) in enumerate(zip(names, positions, strict=True)):
                trail = self._trail(name)
                if trail:
                    trail.steps.append((position, copied, row))
                    if position in trail.pauses:
                        trail.held[position] = trail.steps[-1]
                    layers.update(trail.layers)
            for layer in layers:
                copied[layer] = states[layer][rows].to("cpu", non_blocking=True)

    def fetch(self, wanted: list[list[int]], issued: int, still_open: list[int]) -> list[bytes | None]:
        """Activations by (request, position). Every other issued request that is not open is forgotten."""
        with self._lock:
            found = [self._find(number, position) for number, position in wanted]
            self._issued = issued
            self._open = set(still_open)
            self.trails = {number: trail for number, trail in self.trails.items() if self._is_open(number)}
        return found

    def _is_open(self, number: int) -> bool:
        return number >= self._issued or number in self._open

    def _trail(self, name: str) -> _Trail | None:
        if not name.startswith("doomcut:"):
            return None  # vLLM's own warm-up
        _, digits, layers, pauses, _ = name.split(":")
        number = int(digits)
        if number not in self.trails and layers and self._is_open(number):
            self.trails[number] = _Trail(
                tuple(map(int, layers.split(","))), range(*map(int, pauses.split(",")))
            )
        return self.trails.get(number)

    def _find(self, number: int, position: int) -> bytes | None:
        trail = self.trails.get(number)
        if trail:
            for held, states, row in [trail.held.pop(position)] if position in trail.held else trail.steps:
                if held == position:
                    return (
                        torch.stack([states[layer][row] for layer in trail.layers]).float().numpy().tobytes()
                    )
        return None


def install(runner: Any, tap: Tap, layers: list[int], depth: int, records: bool) -> None:
    """Every rank computes the same graph, and one of them `records`."""
    from vllm.model_executor.models.interfaces import supports_eagle3

    lacking = [name for name in _RUNNER_PARTS if not hasattr(runner, name)]
    if lacking:
        tap.problem = f"its {type(runner).__name__} has no {lacking[0]}"
        return
    # The last of transformers' hidden states comes after the final norm: it is the model's plain output.
    inner = tuple(sorted(set(layers) - {depth}))
    load_model = runner.load_model
    sample_tokens = runner.sample_tokens

    def load_with_outputs(*arguments: Any, **options: Any) -> None:
        load_model(*arguments, **options)
        if inner and not supports_eagle3(runner.get_model()):
            tap.problem = f"{type(runner.get_model()).__name__} does not give out its hidden states"
        elif inner:
            runner.get_model().set_aux_hidden_state_layers(inner)
            runner.use_aux_hidden_state_outputs = True

    @torch.inference_mode()
    def record_and_sample(*arguments: Any, **options: Any) -> Any:
        if records and not tap.problem and (step := runner.execute_model_state):
            batch = step.input_batch
            states = dict(zip(inner, step.aux_hidden_states or (), strict=True)) | {depth: step.hidden_states}
            positions = batch.num_computed_tokens_np + batch.num_scheduled_tokens - 1
            tap.record(batch.req_ids, positions.tolist(), batch.logits_indices, states)
        return sample_tokens(*arguments, **options)

    runner.load_model = load_with_outputs
    runner.sample_tokens = record_and_sample
