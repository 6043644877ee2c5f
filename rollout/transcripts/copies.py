"""Tells the copies of a record from rollouts that happen to be the same.

A copy lets a scorer memorise an episode that sets its threshold, and the recall falls short.
But a confident policy often repeats itself to the letter, and those rollouts are independent samples. So an
episode is a copy only if it equals another in every field, and something shows that this is no accident.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from .fields import as_id, digest

IDS = {
    *("id", "uid", "uuid", "episode", "episode_id", "rollout_id", "trace_id", "request_id", "session_id"),
    *("trial", "trial_name", "sample", "epoch", "seed", "timestamp", "created_at", "_ng_rollout_index"),
    "tool_call_id",
}
"""Fields that may tell a task's episodes apart."""
FEWEST = 5
"""With fewer repeated episodes than this, a pattern among them shows nothing."""
CHANCE = 0.001
"""A pattern shows copies if independent rollouts would make it less often than this."""

_RANDOM_ID = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{16}|[a-f\d]{8}-[a-f\d]{4}-", re.IGNORECASE)
_ROW_NUMBER = re.compile(r"|Unnamed: \d+|__index_level_\d+__")
"""What pandas calls the numbers that it gives to a table's rows as it saves them."""
_LONG_FRACTION = re.compile(r"-?\d{1,15}\.\d{6,}(?:e-\d+)?")
_DECIMALS = 5
"""An export may keep 10 decimals of a number, or parse its last digits in another way."""
_DEEPEST_LABEL = 3
_LONGEST_LABEL = 60


class Print(NamedTuple):
    """What is compared of an episode."""

    task: str
    content: Hashable
    """A digest of its messages."""
    labels: Mapping[str, str]
    """The other fields of its record."""
    file: Hashable = None


def labels_of(fields: Mapping[str, Any], depth: int = 1) -> dict[str, str]:
    """Return a record's single values by their dotted paths, spelt alike for JSON, Parquet and CSV."""
    labels = {}
    for name, value in fields.items():
        if isinstance(value, Mapping) and depth < _DEEPEST_LABEL:
            labels |= {f"{as_id(name)}.{path}": text for path, text in labels_of(value, depth + 1).items()}
        elif isinstance(value, str) and value.startswith(("[", "{")):  # a table's cell of messages
            continue
        elif isinstance(value, str) or not hasattr(value, "__len__"):
            text = as_id(value)
            if _LONG_FRACTION.fullmatch(text) and name not in IDS:
                text = as_id(round(float(text), _DECIMALS))
            if text and not _ROW_NUMBER.fullmatch(as_id(name)):
                labels[as_id(name)] = text if len(text) <= _LONGEST_LABEL else digest(text)
    return labels


def call_label(messages: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return the first id of a tool call that a server drew at random. No other rollout can have it."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            if _RANDOM_ID.search(call["id"]):
                return {"tool_call_id": call["id"]}
    return {}


def find_copies(prints: Sequence[Print]) -> set[int]:
    """Return the places of the episodes to leave out."""
    keys = _keys(prints)
    kept = list(range(len(prints)))
    for rule in (_by_id, _by_file, _by_order, _by_count):
        if len({keys[index] for index in kept}) == len(kept):
            break
        found = rule([keys[index] for index in kept], [prints[index] for index in kept])
        kept = [index for place, index in enumerate(kept) if place not in found]
    return set(range(len(prints))).difference(kept)


def _keys(prints: Sequence[Print]) -> list[int]:
    """Give equal episodes one number. A field that only some have, such as an export's index, is ignored."""
    shared: dict[Hashable, set[str]] = {}
    for each in prints:
        shared.setdefault((each.task, each.content), set(each.labels)).intersection_update(each.labels)
    numbers: dict[Hashable, int] = {}
    keys = []
    for each in prints:
        labels = frozenset((name, each.labels[name]) for name in shared[each.task, each.content])
        keys.append(numbers.setdefault((each.task, each.content, labels), len(numbers)))
    return keys


def _by_id(keys: list[int], prints: list[Print]) -> set[int]:
    """Find the repeats of an episode that has an id. An id that different episodes share is no episode's."""
    ids = []
    contents = defaultdict(set)
    for each in prints:
        named = {name: text for name, text in each.labels.items() if name in IDS}
        ids.append((each.task, frozenset(named.items())))
        contents[ids[-1]].add(each.content)
    doubtful = {frozenset(dict(named)) for (_, named), found in contents.items() if len(found) > 1}
    seen = set()
    copies = set()
    for index, (key, (_, named)) in enumerate(zip(keys, ids, strict=True)):
        if key in seen and named and frozenset(dict(named)) not in doubtful:
            copies.add(index)
        seen.add(key)
    return copies


def _by_file(keys: list[int], prints: list[Print]) -> set[int]:
    """Find the files that equal another, and those that hold only episodes of larger ones, in any order."""
    files = defaultdict(list)
    for index, each in enumerate(prints):
        files[each.file].append(index)
    wholes = {file: tuple(keys[index] for index in places) for file, places in files.items()}
    equal_files = Counter(wholes.values())
    counts = Counter(keys)
    seen: dict[str, Counter[int]] = defaultdict(Counter)
    copies = set()
    for file, places in sorted(files.items(), key=lambda item: -len(item[1])):
        whole = wholes[file]
        tasks = {keys[index]: prints[index].task for index in places}
        if all(key in seen[task] for key, task in tasks.items()):
            # Files that are equal by accident would also share episodes with other files.
            is_equal = len(tasks) > 1 and sum(counts[key] for key in tasks) == equal_files[whole] * len(whole)
            if is_equal or math.prod(_chance_of_repeat(seen[task]) for task in tasks.values()) < CHANCE:
                copies.update(places)
                continue
        for index in places:
            seen[prints[index].task][keys[index]] += 1
    return copies


def _chance_of_repeat(counts: Counter[int]) -> float:
    """Estimate the chance that a task's next rollout is one of these, as Good and Turing do."""
    return 1 - list(counts.values()).count(1) / (counts.total() + 1)


def _by_order(keys: list[int], prints: list[Print]) -> set[int]:
    """Find the stretches that repeat an earlier one episode for episode, as when a log is appended twice."""
    counts = Counter(keys)
    of_task = Counter(each.task for each in prints)
    # The chance that a rollout of the task comes out as this one did.
    chances = {key: (counts[key] - 1) / of_task[each.task] for key, each in zip(keys, prints, strict=True)}
    # Any two places could have begun such a stretch.
    least_surprise = math.log(len(keys) ** 2 / CHANCE)
    first: dict[int, int] = {}
    for index, key in enumerate(keys):
        first.setdefault(key, index)
    copies = set()
    end = 0
    while end < len(keys):
        start = end
        gap = start - first[keys[start]]
        end += 1
        if not gap:
            continue
        while end < len(keys) and keys[end] == keys[end - gap]:
            end += 1
        while start > gap and start - 1 not in copies and keys[start - 1] == keys[start - 1 - gap]:
            start -= 1
        if -sum(math.log(chances[key]) for key in set(keys[start:end])) > least_surprise:
            copies.update(range(start, end))
    return copies


def _by_count(keys: list[int], prints: list[Print]) -> set[int]:
    """Find the copies in a log that is there several times in any order, or whose tasks never vary."""
    counts = Counter(keys)
    if sum(count > 1 for count in counts.values()) < FEWEST:
        return set()
    [(times, _)] = Counter(counts.values()).most_common(1)
    if len(counts) == len({each.task for each in prints}):
        # These are copies, or else rollouts of a deterministic policy, which tell nothing more.
        times = len(keys)
    elif sum(count % times == 0 for count in counts.values()) < 0.9 * len(counts):
        return set()
    seen: Counter[int] = Counter()
    copies = set()
    for index, key in enumerate(keys):
        seen[key] += 1
        if seen[key] > math.ceil(counts[key] / times):
            copies.add(index)
    return copies
