"""Reads logs into episodes. A record that cannot be read is an error, and is never silently left out."""

import re
from dataclasses import replace
from itertools import islice
from os import PathLike
from pathlib import Path

from .copies import Print, find_copies
from .entries import Entry, Gatherer, Named
from .fields import MESSAGES, Record, as_text, decoded, digest, listed
from .files import KINDS, PROXY_LOGS, TABLES, kind, log_files, plain_name, rows
from .formats import PAIRS
from .messages import are_messages
from .rewards import doubt_about_success, give_advantages, tell_success
from .tasks import name_tasks, read_rewards
from .types import LoggedEpisode, Transcripts


def read_transcripts(
    path: str | PathLike[str],
    *,
    task: str | None = None,
    reward: str | None = None,
    messages: str | None = None,
    unit: str | None = None,
    group: str | None = None,
    rewards: str | PathLike[str] | None = None,
    rewards_by: str | None = None,
) -> Transcripts:
    """Read the episodes in a log, or in every log under a folder.

    The result is a list of `LoggedEpisode`. Its attribute `notes` says which format and fields were used, and
    what was skipped or changed. `task`, `reward`, `messages`, `unit` and `group` name [fields](#fields) as
    dotted paths, if the usual ones do not fit. `reward` may also be a weighted sum, such as
    `"correct + 0.2*format"`. `rewards` is a separate file of rewards, which is joined by task, or by the
    field `rewards_by`. [Copies](#copies) of a record are read once. A record that cannot be read raises
    `ValueError`.
    """
    path = Path(path).expanduser()
    table = None if rewards is None else Path(rewards).expanduser()
    for each in filter(None, (path, table)):
        if not each.exists():
            raise FileNotFoundError(f"{each} does not exist")
    if rewards_by and not table:
        raise ValueError("--rewards-by needs a file in --rewards")
    known = read_rewards(table, task, reward, rewards_by) if table else {}
    named = Named(
        task=task,
        reward=reward,
        messages=messages,
        unit=unit,
        group=group,
        key=rewards_by,
        joined=bool(table),
    )
    log = Gatherer(named)
    if path.is_dir():
        log.read_folder(
            path, [file for file in log_files(path) if not (table and file.resolve() == table.resolve())]
        )
    else:
        log.read_file(path)
    entries = log.entries()
    if not entries:
        reason = next(filter(None, log.skipped.values()), None)
        raise ValueError(reason or f"{path} holds no episodes; logs are JSONL, JSON, Parquet, CSV or .eval")
    if reward and not table and not log.reward_fields:
        raise ValueError(log.no_reward)

    tasks, origins = name_tasks([each.clues for each in entries], {} if rewards_by else known)
    notes = log.notes(listed(origins), table.name if table else listed(log.reward_fields))
    episodes = [
        replace(each.episode, task=name, unit=each.episode.unit or name)
        for each, name in zip(entries, tasks, strict=True)
    ]
    if table:
        episodes = _joined(episodes, entries, known, table, notes)
    elif not _sums_are_rewards(entries):
        columns = log.highest_terms
        notes.append(
            f"TRL's table does not hold the weights of {listed(map(repr, columns), 10)}, and its advantages "
            "do not confirm a plain sum, so the episodes have no reward. Give the reward as --reward "
            f"'{' + '.join(f'WEIGHT*{name}' for name in islice(columns, 2))}', or name one column."
        )
        episodes = [replace(each, reward=None) for each in episodes]
    is_proxy = all(each.clues.file.name in PROXY_LOGS for each in entries)
    if not (is_proxy or tell_success(episodes)):
        episodes = [replace(each, success=None) for each in episodes]
    elif any(each.success not in (None, (each.reward or 0) >= 1) for each in episodes):
        notes.append("The field 'success' says which episodes succeeded.")
    doubt = doubt_about_success(log.highest_terms)
    if doubt:
        episodes = [replace(each, doubt=doubt) if each.success is None else each for each in episodes]
    episodes = _without_copies(episodes, entries, notes)
    return Transcripts(episodes, map(as_text, notes), writer="proxy" if is_proxy else log.trainer())


def _joined(
    episodes: list[LoggedEpisode],
    entries: list[Entry],
    known: dict[str, float | None],
    table: Path,
    notes: list[str],
) -> list[LoggedEpisode]:
    """Give the episodes the rewards of a table, and note those that it lacks."""
    keys = []
    for episode, entry in zip(episodes, entries, strict=True):
        trial = episode.labels.get("trial_name")
        keys.append(entry.key or (trial if trial in known else episode.task))
    if known.keys().isdisjoint(keys):
        what = "episodes" if entries[0].key else "tasks"
        ours = listed(map(repr, keys))
        theirs = listed(map(repr, known)) or "none"
        raise ValueError(
            f"{table.name} has none of the log's {what}: the log has {ours}, and it has {theirs}"
        )
    absent = [key for key in keys if key not in known]
    if absent:
        notes.append(f"{table.name} has no reward for {listed(map(repr, absent))}.")
    return [
        replace(episode, reward=None if entry.failed else known.get(key))
        for episode, entry, key in zip(episodes, entries, keys, strict=True)
    ]


def _sums_are_rewards(entries: list[Entry]) -> bool:
    """A gate replaces TRL's advantages, so they show nothing in a dump with aborts."""
    has_aborts = any(each.episode.aborted for each in entries)
    return has_aborts or give_advantages(each.summed for each in entries if each.summed)


def _without_copies(
    episodes: list[LoggedEpisode], entries: list[Entry], notes: list[str]
) -> list[LoggedEpisode]:
    prints = [
        Print(task=each.task, content=digest(each.messages), labels=each.labels, file=entry.clues.file)
        for each, entry in zip(episodes, entries, strict=True)
    ]
    copies = find_copies(prints)
    if copies:
        notes.append(
            f"Copies of other records are read once ({len(copies):,}; the first is "
            f"{episodes[min(copies)].source}). If they are rollouts of their own, give each an `episode_id`."
        )
    return [each for index, each in enumerate(episodes) if index not in copies]


def is_score_table(path: str | PathLike[str]) -> bool:
    """Whether it is a table that has the columns of scores, or none that could hold messages."""
    path = Path(path).expanduser()
    if not path.is_file():
        return path.exists() and not path.is_dir()  # a pipe can be read only once
    if kind(path) not in KINDS:
        with path.open("rb") as file:  # a table of scores is never compressed
            return plain_name(path).name == path.name and not re.match(rb"[^\w\"]*[{\[]", file.read(4096))
    if kind(path) not in TABLES:
        return False
    try:
        return _has_no_messages(path)
    except (ValueError, StopIteration):  # The reader of score tables says what is wrong with it.
        return plain_name(path).name == path.name


def _has_no_messages(path: Path) -> bool:
    table = rows(path)
    header = Record(dict.fromkeys(next(table)[1]))
    if all(map(header.has, ("episode", "round", "score"))):
        return True
    if header.first(MESSAGES) or any(all(map(header.has, pair)) for pair in PAIRS):
        return False
    cells = [decoded(cell) for _, row in islice(table, 5) for cell in row]
    inner = [decoded(value) for cell in cells if isinstance(cell, dict) for value in cell.values()]
    return not any(map(are_messages, cells + inner))
