"""Reading what W&B wrote offline."""

import json

from wandb.proto.wandb_internal_pb2 import Record


def wandb_records(path):
    """W&B's offline file is a LevelDB log: 32 KiB blocks of chunks, each with a 7-byte header."""
    data, position, parts = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        parts += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def wandb_runs(folder):
    """What W&B was told of the run, at each start."""
    paths = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    return [next(each.run for each in wandb_records(path) if each.HasField("run")) for path in paths]


def wandb_points(folder):
    [path] = folder.glob("wandb/offline-run-*/*.wandb")
    return [
        {item.key or "".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in wandb_records(path)
        if record.HasField("history")
    ]
