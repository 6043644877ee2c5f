"""Reads logs into episodes. A record that cannot be read is an error, and is never silently left out."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from os import PathLike
from pathlib import Path

from .fields import (
    GROUPS,
    REWARDS,
    TASKS,
    Record,
    as_id,
    as_reward,
    as_text,
    decoded,
    digest,
    is_true,
    listed,
)
from .files import KINDS, TABLES, kind, log_files, naming, plain_name, rows, values
from .formats import MESSAGES, PAIRS, Found, as_record, find, records
from .messages import are_messages, convert, without_echoes
from .tasks import Clues, name_tasks, read_rewards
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
    dotted paths, if the usual ones do not fit. `rewards` is a separate file of rewards, which is joined by
    task, or by the field `rewards_by`. A record that cannot be read raises `ValueError`.
    """
    path = Path(path).expanduser()
    table = None if rewards is None else Path(rewards).expanduser()
    for each in filter(None, (path, table)):
        if not each.exists():
            raise FileNotFoundError(f"{each} does not exist")
    if rewards_by and not table:
        raise ValueError("--rewards-by needs a file in --rewards")
    known = read_rewards(table, task, reward, rewards_by) if table else {}
    log = _Log(
        task=task,
        reward=reward,
        messages=messages,
        unit=unit,
        group=group,
        key=rewards_by,
        joined=bool(table),
    )
    if not path.is_dir():
        log.read(path, path.name)
    else:
        for file in log_files(path):
            if not table or file.resolve() != table.resolve():
                log.read(file, file.relative_to(path).as_posix())
    if not log.episodes:
        reason = next(filter(None, log.skipped.values()), None)
        raise ValueError(reason or f"{path} holds no episodes; logs are JSONL, JSON, Parquet, CSV or .eval")
    if reward and not table and not log.reward_fields:
        raise ValueError(log.no_reward)
    tasks, origins = name_tasks(log.clues, {} if rewards_by else known)
    keys = log.keys if rewards_by else tasks
    if table and known.keys().isdisjoint(keys):
        what = "episodes" if rewards_by else "tasks"
        ours = listed(map(repr, keys))
        theirs = listed(map(repr, known)) or "none"
        raise ValueError(
            f"{table.name} has none of the log's {what}: the log has {ours}, and it has {theirs}"
        )
    episodes = []
    for each, name, key, failed in zip(log.episodes, tasks, keys, log.failed, strict=True):
        value = known.get(key) if table else each.reward
        episodes.append(replace(each, task=name, unit=each.unit or name, reward=None if failed else value))
    notes = log.notes(listed(origins), table.name if table else listed(log.reward_fields))
    absent = [key for key in keys if key not in known]
    if table and absent:
        notes.append(f"{table.name} has no reward for {listed(map(repr, absent))}.")
    return Transcripts(episodes, map(as_text, notes))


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
    with suppress(ValueError, StopIteration):  # the reader of score tables says what is wrong with it
        table = rows(path)
        header = Record(dict.fromkeys(next(table)[1]))
        if all(map(header.has, ("episode", "round", "score"))):
            return True
        if header.first(MESSAGES) or any(all(map(header.has, pair)) for pair in PAIRS):
            return False
        cells = [decoded(cell) for _, row in islice(table, 5) for cell in row]
        inner = [decoded(value) for cell in cells if isinstance(cell, dict) for value in cell.values()]
        return not any(map(are_messages, cells + inner))
    return True


@dataclass
class _Log:
    """Gathers episodes, whose tasks stay open until all are in. It keeps no raw record."""

    # The fields that the user has named, if any. `key` is the one that rewards are joined by.
    task: str | None
    reward: str | None
    messages: str | None
    unit: str | None
    group: str | None
    key: str | None
    joined: bool
    """Whether the rewards come from another file."""

    def __post_init__(self) -> None:
        self.episodes: list[LoggedEpisode] = []
        self.clues: list[Clues] = []
        self.failed: list[bool] = []
        self.keys: list[str] = []
        """By which rewards are joined, if not by task."""
        self.skipped: dict[str, str | None] = {}
        """Each file without episodes, and what its first record lacks."""
        self.reward_fields: Counter[str] = Counter()
        self._group_fields: set[str] = set()
        self.no_reward = ""
        self._echoes = 0
        self._formats: Counter[tuple[str, str]] = Counter()

    def read(self, file: Path, name: str) -> None:
        episodes_before = len(self.episodes)
        lacking = None
        with naming(name):
            for outer, value in values(file):
                for place, item in records(outer, value, self.messages):
                    record = as_record(item)
                    source = as_text(f"{name}, {place}")
                    with naming(place):
                        found = find(record, self.messages)
                        if found:
                            self._add(record, found, file, source)
                        elif not lacking:
                            lacking = f"{source}: it holds no messages; {self._why_none(record, item)}"
        if len(self.episodes) == episodes_before:
            self.skipped[name] = lacking
        elif lacking:
            raise ValueError(lacking)

    def _why_none(self, record: Record, item: object) -> str:
        if not record.fields:
            return f"it is {item!r:.60}"
        if self.messages:
            return record.lacks(self.messages)
        return f"{record.lacks('messages')}. Name their field with --messages"

    def _add(self, record: Record, found: Found, file: Path, source: str) -> None:
        converted = convert(found.messages, found.prompt)
        messages = without_echoes(converted)
        self._echoes += len(converted) - len(messages)
        self._formats[found.format, found.field] += 1
        stop_reason = str(record.get("stop_reason") or record.get("outcome.stop_reason"))
        marked = is_true(record.get("aborted")) or is_true(record.get("outcome.aborted"))
        episode = LoggedEpisode(
            task="",
            reward=self._reward_of(record, found, source),
            unit=record.need_id(self.unit) if self.unit else as_id(record.get("unit")),
            messages=messages,
            source=source,
            aborted=stop_reason == "aborted" or marked,
            group=self._group_of(record),
        )
        self.episodes.append(episode)
        self.failed.append(found.failed or stop_reason in ("error", "cancelled"))
        if self.key:
            self.keys.append(record.need_id(self.key))

        # A record with a unit was written for doomcut, so its `task` means what it does here.
        ours = bool(episode.unit and not self.unit)
        prompt = [each["content"] for each in takewhile(lambda each: each["role"] != "assistant", messages)]
        clues = Clues(
            source=source,
            file=file,
            fields=self._task_fields(record, found, ours),
            trusted=ours or bool(self.task),
            prompt=digest(prompt),
            scope=found.scope,
        )
        self.clues.append(clues)

    def _reward_of(self, record: Record, found: Found, source: str) -> float | None:
        fields = [self.reward] if self.reward else [*found.rewards, *REWARDS]
        field = None if self.joined else record.first(fields)
        if not field:
            self.no_reward = self.no_reward or f"{source}: {record.lacks(fields[0])}"
            return None
        self.reward_fields[repr(field)] += 1
        return as_reward(record.get(field), field)

    def _group_of(self, record: Record) -> str | None:
        field = self.group or record.first(GROUPS)
        if not field:
            return None
        group = record.need_id(field) if self.group else as_id(record.get(field))
        if group:
            self._group_fields.add(repr(field))
        return group or None

    def _task_fields(self, record: Record, found: Found, ours: bool) -> dict[str, str]:
        if self.task:
            return {self.task: record.need_id(self.task)}
        names = found.tasks or (("task", *TASKS) if ours else TASKS)
        ids = {name: as_id(record.get(name)) for name in names}
        if found.format == "verifiers" and ids.get("task") == "default":
            del ids["task"]
        return {name: text for name, text in ids.items() if text}

    def notes(self, tasks: str, rewards: str) -> list[str]:
        names, fields = (listed(column, 5) for column in zip(*self._formats, strict=True))
        reward = f"the reward from {rewards}" if rewards else "no field gives a reward"
        notes = [f"Read as {names}: the messages come from {fields}; the task from {tasks}; {reward}."]
        if self._group_fields:
            notes.append(
                f"A task's episodes are one group if they share {listed(sorted(self._group_fields))}."
            )
        if self.skipped:
            notes.append(f"Skipped files that hold no episodes: {listed(self.skipped)}.")
        if self._echoes:
            notes.append(f"Observations that were logged twice in a row are read once ({self._echoes:,}).")
        failed = sum(self.failed)
        if failed:
            notes.append(f"Episodes that ended in an error of the harness have no reward ({failed:,}).")
        return notes
