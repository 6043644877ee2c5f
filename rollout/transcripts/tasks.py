"""Names each logged episode's task, and reads rewards that are kept in another file."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from .fields import NAMES, REWARDS, TASKS, Record, as_id, as_reward, listed
from .files import kind, naming, plain_name, values

_BY_TASK = ", and rewards are joined by task. To join them by episode, name its field with --rewards-by"
_SWE_BENCH = {"unresolved_ids": 0.0, "empty_patch_ids": 0.0, "resolved_ids": 1.0}


class Clues(NamedTuple):
    """What one episode says about its task. Only the whole log shows which of it to believe."""

    source: str
    file: Path
    fields: dict[str, str]
    """Those that could name the task, the likeliest first."""
    trusted: bool
    """Whether a field is the task even if it never changes."""
    prompt: str
    scope: str


def name_tasks(episodes: list[Clues], known: dict[str, float | None]) -> tuple[list[str], list[str]]:
    """Each episode's task, and where it came from. `known` has the tasks of a table of rewards."""
    ids = defaultdict(set)
    prompts = defaultdict(set)
    files = defaultdict(list)
    for each in episodes:
        files[each.file].append(each)
        for field, value in each.fields.items():
            ids[field].add(value)
            prompts[field].add(each.prompt)
    # One name over many prompts is the benchmark's.
    labels = {field for field in NAMES if len(ids[field]) == 1 and len(prompts[field]) > 1}
    scoped = len({each.scope for each in episodes if each.scope}) > 1
    tasks = []
    origins = []
    for file, group in files.items():
        usable = [[f for f in each.fields if each.trusted or f not in labels] for each in group]
        chosen = [min(fields, key=lambda field: len(ids[field]) == 1, default=None) for fields in usable]
        usual = next(filter(None, chosen), None)
        file_task = _name_of(file, known) if len(group) == 1 else None
        for each, field in zip(group, chosen, strict=True):
            if field:
                task = f"{each.scope}/{each.fields[field]}" if scoped and each.scope else each.fields[field]
                origin = repr(field)
            elif usual:
                raise ValueError(
                    f"{each.source}: it has no task, and the other records have one in {usual!r}"
                )
            elif file_task:
                task = file_task
                origin = "the name of the file or its folder"
            else:
                same = (
                    f"{listed(map(repr, each.fields))} never changes" if each.fields else "no field names it"
                )
                task = f"prompt-{each.prompt}"
                origin = f"a digest of the prompt ({same})"
            tasks.append(task)
            origins.append(origin)
    return tasks, origins


def _name_of(file: Path, known: dict[str, float | None]) -> str | None:
    """The SWE agents name a file after its instance. Other names are as often a run's or an episode's."""
    name = plain_name(file)
    traj = ".traj" in (name.suffix.lower(), Path(name.stem).suffix.lower())
    stem = as_id(name.stem.removesuffix(".traj"))
    names = (stem, name.name, *(folder.name for folder in file.absolute().parents[:2]))
    return next((each for each in names if each in known), stem if traj else None)


def read_rewards(
    path: Path, task: str | None, reward: str | None, by: str | None = None
) -> dict[str, float | None]:
    """`task` and `reward` name columns where the table has them. `by` names the key, in place of the task."""
    keys = [] if by else [*TASKS, "id"]
    named = by or task
    if named:
        keys = [named, *keys, named.rpartition(".")[2]]
    rewards: dict[str, float | None] = {}
    with naming(path.name):
        whole = list(values(path))
        if len(whole) == 1 and isinstance(whole[0][1], list):
            whole = [(f"record {number}", row) for number, row in enumerate(whole[0][1], 1)]
        for place, row in whole:
            with naming(place):
                if not isinstance(row, dict):
                    raise ValueError(f"it must be an object with a task and a reward, not {row!r:.60}")
                for name, value in _rewards(Record(row), keys, reward, mapping=".json" in kind(path)):
                    if rewards.setdefault(name, value) != value:
                        advice = "" if by else _BY_TASK
                        raise ValueError(f"{by or 'task'} {name!r} has two rewards{advice}")
    return rewards


def _rewards(
    row: Record, keys: list[str], reward: str | None, mapping: bool
) -> list[tuple[str, float | None]]:
    rewards = [reward] if reward else REWARDS
    if isinstance(row.get("resolved_ids"), list):
        return list(
            {as_id(i): value for key, value in _SWE_BENCH.items() for i in row.get(key) or []}.items()
        )
    name = row.first(keys)
    if name or not mapping:
        field = row.first(rewards) or reward or "reward"
        if not row.has(field):
            raise ValueError(row.lacks(field))
        return [(row.need_id(name or keys[0]), as_reward(row.get(field), field))]
    # An object from ids to rewards, or to records as in SWE-bench's report for one instance.
    pairs = []
    for key, value in row.fields.items():
        field = Record(value).first(rewards) if isinstance(value, dict) else None
        if field:
            value = Record(value).get(field)
        pairs.append((as_id(key), as_reward(value, key)))
    return pairs
