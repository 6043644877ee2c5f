"""From the original files to a catalogue folder, in one pass over the products."""

import hashlib
import json
import logging
import random
from array import array
from pathlib import Path
from typing import get_args

import numpy as np
from safetensors.numpy import save_file

from .goals import GoalKind, goal_count
from .search import IndexBuilder
from .sources import Sources

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "catalogue.json"
PRODUCTS = "products.jsonl"
ARRAYS = "arrays.safetensors"
_SHUFFLE_SEED = 233
"""AgentGym's, so that `webshop_N` is the same goal there and here."""


def build(sources: Sources, folder: Path) -> None:
    index = IndexBuilder()
    hashed = hashlib.sha256()
    asins: list[bytes] = []
    offsets = array("q", [0])
    counts = {kind: array("q", [0]) for kind in get_args(GoalKind)}
    with (folder / PRODUCTS).open("wb") as file:
        for product in sources.products():
            line = json.dumps(vars(product), ensure_ascii=False, separators=(",", ":")).encode() + b"\n"
            hashed.update(line)
            offsets.append(offsets[-1] + file.write(line))
            asins.append(product.asin.encode())
            index.add(product.searchable)
            for kind, totals in counts.items():
                totals.append(totals[-1] + goal_count(product, kind))
            if len(asins) % 100_000 == 0:
                log.info("Read %s products", f"{len(asins):,}")
    if not asins:
        raise ValueError(f"{sources.items} holds no products")

    names = np.array(asins)
    arrays = index.arrays() | {
        "offsets": np.asarray(offsets),
        "asins": names.view(np.uint8).reshape(len(names), -1),
    }
    for kind, totals in counts.items():
        order = array("q", range(totals[-1]))
        random.Random(_SHUFFLE_SEED).shuffle(order)
        arrays |= {f"{kind}_starts": np.asarray(totals), f"{kind}_order": np.asarray(order)}
    save_file(arrays, folder / ARRAYS)
    (folder / ARRAYS).chmod((folder / PRODUCTS).stat().st_mode)  # safetensors writes for the owner alone
    manifest = {"format_version": FORMAT_VERSION, "digest": hashed.hexdigest()[:12]}
    (folder / MANIFEST).write_text(json.dumps(manifest))
