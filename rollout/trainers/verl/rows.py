"""Reads and writes a step's rows in verl's TransferQueue, where each tensor has a length of its own."""

# pyright: reportMissingImports=false

from functools import cached_property
from typing import Any

import numpy as np
import torch
import transfer_queue
from tensordict import TensorDict

from .records import LACKS_ROUTES


class Rows:
    """The episodes of a step, without the rows that verl adds as padding.

    Arrays are `[episodes, response tokens]`, and padded with 0 on the right.
    """

    def __init__(self, batch: Any) -> None:
        """`batch` is verl's `KVBatchMeta`, which holds the rows' keys."""
        self._batch = batch
        self._episodes = [row for row, tag in enumerate(batch.tags) if not tag.get("is_padding")]
        self.keys: list[str] = [batch.keys[row] for row in self._episodes]
        mask = self._get("response_mask", batch.keys)
        self._lengths: list[int] = mask.offsets().diff().tolist()
        self.mask = self._padded(mask) > 0
        """It is true at the tokens that the policy sampled."""

    @cached_property
    def extra_fields(self) -> list[dict[str, Any]]:
        return list(self._get("extra_fields", self.keys))

    def read(self, field: str) -> np.ndarray:
        return self._padded(self._get(field, self._batch.keys))

    def values_of(self, fields: list[str]) -> list[dict[str, Any]]:
        """Return, for each episode, those of these fields that the rows have. Each holds one value a row."""
        # A request fails unless at least one of its fields exists.
        selected = sorted({"uid", *fields})
        data = transfer_queue.kv_batch_get(
            keys=self.keys, partition_id=self._batch.partition_id, select_fields=selected
        )
        values: list[dict[str, Any]] = [{} for _ in self.keys]
        for field in set(fields) & set(data.keys()):
            for row, value in zip(values, data[field], strict=True):
                row[field] = value.item() if isinstance(value, torch.Tensor) else value
        return values

    def rewards(self) -> list[float]:
        # verl keeps rewards as float32, in which 0.7 is under a `success_at` of 0.7. Printing one gives back
        # the digits that the reward function returned.
        return [float(str(reward)) for reward in self.read("rm_scores").sum(axis=1)]

    def on_last_token(self, numbers: np.ndarray) -> np.ndarray:
        """Return an array with each episode's number at its last token, which is how verl holds rewards."""
        array = np.zeros(self.mask.shape)
        last_tokens = np.take(self._lengths, self._episodes) - 1
        array[np.arange(len(array)), last_tokens] = numbers
        return array

    def write(self, **arrays: np.ndarray) -> Any:
        """Replace these fields, with zeros in verl's padding rows, and return the new `KVBatchMeta`."""
        fields = {}
        for name, array in arrays.items():
            padded = torch.zeros(len(self._lengths), array.shape[1])
            padded[self._episodes] = torch.tensor(array, dtype=torch.float32)
            fields[name] = [row[:length] for row, length in zip(padded, self._lengths, strict=True)]
        return self._put(fields, self._batch.keys)

    def fill_routes(self) -> None:
        """Give zeros as `routed_experts` to the episodes that lack them, since router replay reads every row.

        The agent loop cannot do this: an episode without a reply has never seen their shape.
        """
        lacking = []
        routed = []
        for key, extra in zip(self.keys, self.extra_fields, strict=True):
            if extra.get(LACKS_ROUTES):
                lacking.append(key)
            else:
                routed.append(key)
        if lacking and routed:
            example = self._get("routed_experts", routed[:1])[0]
            lengths = [len(ids) for ids in self._get("input_ids", lacking).unbind()]
            zeros = [example.new_zeros((length, *example.shape[1:])) for length in lengths]
            self._put({"routed_experts": zeros}, lacking)

    def _padded(self, nested: torch.Tensor) -> np.ndarray:
        return nested.to_padded_tensor(0).float().numpy()[self._episodes]

    def _get(self, field: str, keys: list[str]) -> Any:
        partition = self._batch.partition_id
        return transfer_queue.kv_batch_get(keys=keys, partition_id=partition, select_fields=[field])[field]

    def _put(self, fields: dict[str, list[torch.Tensor]], keys: list[str]) -> Any:
        nested = {
            name: torch.nested.as_nested_tensor(rows, layout=torch.jagged) for name, rows in fields.items()
        }
        return transfer_queue.kv_batch_put(
            keys=keys, partition_id=self._batch.partition_id, fields=TensorDict(nested, len(keys))
        )


def column(batch: Any, name: str, default: object) -> list[Any]:
    """Return a column of a batch of prompts, or else `default` for each row."""
    return list(batch[name]) if name in batch else [default] * len(batch)


def uid_of(key: str) -> str:
    """Return the group of a row. verl's keys are `{group}_{sample}_{part}`."""
    return key.rsplit("_", 2)[0]


def queued_prompts() -> dict[str, str]:
    """Return the status of each training group that has not yet been trained on or dropped, by its uid."""
    tags = (transfer_queue.kv_list("train") or {}).get("train", {})
    return {uid: tag["status"] for uid, tag in tags.items() if tag.get("is_prompt")}
