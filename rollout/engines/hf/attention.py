"""Attention over a packed batch of many episodes' tokens, plugged into transformers' attention interface.

The cache gives each episode a contiguous row, so attention reads it in place: a paged cache would have to be
gathered first, which on a CPU costs more than the attention does.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .scheduler import Chunk

ATTENTION = "doomcut"
GROWTH = 256


def avoid_cudnn(device: torch.device) -> None:
    """On an H100 torch prefers cuDNN's attention, which plans anew for each shape. Ours change at every pass.

    The switch is for the whole process, as vLLM also sets it.
    """
    if device.type == "cuda":
        torch.backends.cuda.enable_cudnn_sdp(False)


class KVCache:
    """Holds `[2, rows, kv_heads, capacity, head_size]` for each layer, and grows with the longest episode."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._layers: dict[int, Tensor] = {}

    def layer(self, index: int, key: Tensor, length: int) -> Tensor:
        old = self._layers.get(index)
        if old is not None and old.shape[3] >= length:
            return old
        # Zeros, because a masked position that held a NaN would still spoil the sum.
        new = key.new_zeros(2, self._rows, key.shape[1], -(-length // GROWTH) * GROWTH, key.shape[3])
        if old is not None:
            new[:, :, :, : old.shape[3]] = old
        self._layers[index] = new
        return new

    def copy(self, source: int, target: int, length: int) -> None:
        for layer in self._layers.values():
            layer[:, target, :, :length] = layer[:, source, :, :length]

    def clear(self) -> None:
        self._layers.clear()


class PackedBatch:
    """Where each token of one forward pass belongs. `chunks` must have its one-token chunks first.

    `band_rows` trades calls for padding: few on a CPU, where reading the cache is the cost, and all of them
    on a GPU, where launching a kernel is.
    """

    def __init__(self, chunks: list[Chunk], kv: KVCache, band_rows: int, device: torch.device) -> None:
        self.kv = kv
        self.length = max(chunk.end for chunk in chunks)
        places = [(chunk.row, position) for chunk in chunks for position in range(chunk.start, chunk.end)]
        self.rows, self.positions = torch.tensor(places, device=device).T
        singles = [chunk for chunk in chunks if chunk.end - chunk.start == 1]
        self._singles = len(singles)
        self._prompts = chunks[len(singles) :]
        banded: dict[int, list[Chunk]] = defaultdict(list)
        for chunk in singles:
            banded[chunk.row // band_rows].append(chunk)
        self._bands = [
            (slice(min(c.row for c in band), max(c.row for c in band) + 1), max(c.end for c in band))
            for band in banded.values()
        ]
        """(rows, length): neighbouring rows whose single tokens are attended in one padded call."""
        self._masks: dict[int | None, tuple[list[Tensor], list[Tensor]]] = {}

    def attend(self, query: Tensor, layer: Tensor, scale: float | None, window: int | None) -> Tensor:
        """`query` is `[1, heads, tokens, head_size]`; the result is `[1, tokens, heads, head_size]`."""
        if window not in self._masks:
            self._masks[window] = self._build_masks(layer, window)
        band_masks, prompt_masks = self._masks[window]
        keys, values = layer
        _, heads, _, size = query.shape
        parts = []
        if self._singles:
            # The heads that share a key head are laid along the query axis, so that it is read once.
            rows = self.rows[: self._singles]
            spread = query.new_zeros(keys.shape[0], heads, size)
            spread[rows] = query[0, :, : self._singles].transpose(0, 1)
            folded = spread.view(keys.shape[0], keys.shape[1], -1, size)
            for (band, length), mask in zip(self._bands, band_masks, strict=True):
                folded[band] = scaled_dot_product_attention(
                    folded[band], keys[band, :, :length], values[band, :, :length], mask, scale=scale
                )
            parts.append(spread[rows])
        offset = self._singles
        for chunk, mask in zip(self._prompts, prompt_masks, strict=True):
            count = chunk.end - chunk.start
            # Key heads are laid along the batch axis. With a mask, `enable_gqa` would leave CUDA only the
            # kernel that stores every score, in float32.
            asking = query[0, :, offset : offset + count].unflatten(0, (keys.shape[1], -1))
            seen = layer[:, chunk.row, :, None, : chunk.end].expand(-1, -1, asking.shape[1], -1, -1)
            output = scaled_dot_product_attention(asking, seen[0], seen[1], mask, scale=scale)
            parts.append(output.flatten(0, 1).transpose(0, 1))
            offset += count
        return torch.cat(parts)[None]

    def _build_masks(self, layer: Tensor, window: int | None) -> tuple[list[Tensor], list[Tensor]]:
        columns = torch.arange(self.length, device=layer.device)

        def mask(positions: Tensor, length: int) -> Tensor:
            distance = positions[:, None] - columns[:length]
            hidden = (distance < 0) | (distance >= (window or length))
            return layer.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)

        # A row with no token in this pass attends to its first position; the result is dropped.
        latest = columns.new_zeros(layer.shape[1])
        latest[self.rows[: self._singles]] = self.positions[: self._singles]
        return (
            [mask(latest[band], length)[:, None, None] for band, length in self._bands],
            [mask(columns[chunk.start : chunk.end], chunk.end) for chunk in self._prompts],
        )


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed: PackedBatch,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    layer = packed.kv.layer(module.layer_idx, key, packed.length)
    layer[0][packed.rows, :, packed.positions] = key[0].transpose(0, 1)
    layer[1][packed.rows, :, packed.positions] = value[0].transpose(0, 1)
    return packed.attend(query, layer, scaling, sliding_window), None


AttentionInterface.register(ATTENTION, _attention)
