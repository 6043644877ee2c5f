"""Replaces the prompts that the gate passes over, before verl hands a batch to its agent loops."""

# pyright: reportMissingImports=false

from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from verl.utils import tensordict_utils

from ...gating import Gate
from ..task_picker import Offer, TaskPicker


def choose_prompts(
    batch: Any, tasks: Sequence[str | None], gate: Gate, picker: TaskPicker[Any]
) -> tuple[Any, Sequence[str | None], Sequence[int]]:
    """Return as many prompts, with each one's task and visit. A row that is not gated has no task."""
    if not gate.chooses_tasks:
        return batch, tasks, gate.take_visits(len(tasks))
    offers = []
    for index, task in enumerate(tasks):
        row = tensordict_utils.index_select_tensor_dict(batch, [index])
        offers.append(Offer(task or "", row, is_gated=task is not None))
    picks = picker.fill(offers, gate, lambda: gate.take_visits(1)[0])
    visits = [pick.visit for pick in picks]
    if all(pick.offer is offer for pick, offer in zip(picks, offers, strict=True)):
        return batch, tasks, visits

    chosen = tensordict_utils.concat_tensordict([pick.offer.row for pick in picks])
    # verl tells groups apart by `uid`, and a row that has run before still has that of its old group.
    tensordict_utils.assign_non_tensor_stack(chosen, "uid", [str(uuid4()) for _ in picks])
    step = tensordict_utils.get_non_tensor_data(batch, "global_steps", None)
    tensordict_utils.assign_non_tensor_data(chosen, "global_steps", step)
    return chosen, [pick.offer.task if pick.offer.is_gated else None for pick in picks], visits
