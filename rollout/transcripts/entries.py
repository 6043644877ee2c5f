"""Gathers the episodes of a log's files, with what is needed to settle their tasks and rewards later."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from . import harbor, limits
from .copies import call_label, labels_of
from .fields import GROUPS, REWARDS, TASKS, Record, as_id, as_reward, as_text, digest, is_true, listed
from .files import naming, plain_name, values
from .formats import TRL, Found, as_record, find, is_padding, records
from .messages import convert, without_echoes
from .rewards import Summed, weighted_sum, weights_in
from .steps import Step, step_of
from .tasks import Clues
from .types import LoggedEpisode

_ABORTED = ("aborted", "outcome.aborted", "doomcut_aborted", "metrics.doomcut/aborted")
_SUCCESS = ("success", "outcome.success")
_VALIDATION_FILE = re.compile(r"/eval_[^/]*rollouts[^/]*$|/step_\d+/eval/|/evals/step_\d+/")
"""These are prime-rl's."""
_VALIDATION_FOLDER = re.compile(r"(?:^|[_-])(?:val|valid|validation|eval)(?:[_-]|$)")
"""verl's two dumps differ only in their folders, which the user names."""


class Named(NamedTuple):
    """The fields that the user has named, if any."""

    task: str | None
    reward: str | None
    messages: str | None
    unit: str | None
    group: str | None
    key: str | None
    """The field by which rewards are joined."""
    joined: bool
    """Whether the rewards come from another file."""


class Entry(NamedTuple):
    episode: LoggedEpisode
    """Its task is still empty."""
    clues: Clues
    failed: bool
    """Whether the harness failed."""
    key: str | None
    validation: bool
    """Whether a trainer ran it to measure the policy, and not to train it."""
    summed: Summed | None
    """For a row of TRL's table whose reward is the plain sum of several columns."""


class Gatherer:
    """Reads one file after another. It keeps no raw record."""

    def __init__(self, named: Named) -> None:
        self.skipped: dict[str, str | None] = {}
        """Each file without episodes, and what its first record lacks."""
        self.reward_fields: Counter[str] = Counter()
        self.highest_terms: dict[str, float] = {}
        self.no_reward = ""
        self._named = named
        self._entries: list[Entry] = []
        self._side_files: set[Path] = set()
        self._group_fields: set[str] = set()
        self._echoes = 0
        self._padding = 0
        self._formats: Counter[tuple[str, str]] = Counter()

    def read_folder(self, folder: Path, files: list[Path]) -> None:
        folder = folder.absolute()
        files = [file.absolute() for file in files]
        trials = harbor.trials_among(files) if self._named.messages in (None, "steps") else {}
        read: set[Path] = set()
        for file in files:
            trial = next((each for each in file.parents if each in trials), None)
            if trial and trial not in read:
                if self._read_trial(trial, trials[trial], within=folder):
                    read.add(trial)
                else:
                    del trials[trial]
            if trial not in read:
                self._read(file, file.relative_to(folder).as_posix(), values(file))

    def read_file(self, file: Path) -> None:
        self.read_folder(file.parent, [file])

    def entries(self) -> list[Entry]:
        """Return the episodes, without those of validation if there are others."""
        whole = self._whole_entries()
        return [each for each in whole if not each.validation] or whole

    def _whole_entries(self) -> list[Entry]:
        def is_part(file: Path) -> bool:
            return bool(self._side_files) and file.with_name(plain_name(file).name) in self._side_files

        return [each for each in self._entries if not is_part(each.clues.file)]

    def _read_trial(self, folder: Path, files: list[Path], within: Path) -> bool:
        file = files[0] if files else folder / harbor.RESULT
        name = file.relative_to(within).as_posix()
        with naming(folder.name):
            record = harbor.read_trial(folder, files)
        if record:
            self._read(file, name, [("line 1", record)])
        return bool(record)

    def _read(self, file: Path, name: str, content: Iterable[tuple[str, Any]]) -> None:
        episodes_before = len(self._entries)
        lacking = None
        with naming(name):
            for place, item in records(content, self._named.messages):
                record = as_record(item)
                source = as_text(f"{name}, {place}")
                if is_padding(record):
                    self._padding += 1
                    continue
                with naming(place):
                    if harbor.is_trajectory(record):
                        self._side_files |= harbor.side_files(record, file)
                        record = Record(harbor.continued(record.fields, file))
                    found = find(record, self._named.messages)
                    if found:
                        self._entries.append(self._entry(record, found, file, source))
                    elif not lacking:
                        lacking = f"{source}: it holds no messages; {self._why_none(record, item)}"
        if len(self._entries) == episodes_before:
            self.skipped[name] = lacking
        elif lacking:
            raise ValueError(lacking)

    def _why_none(self, record: Record, item: object) -> str:
        if not record.fields:
            return f"it is {item!r:.60}"
        if self._named.messages:
            return record.lacks(self._named.messages)
        return f"{record.lacks('messages')}. Name their field with --messages"

    def _entry(self, record: Record, found: Found, file: Path, source: str) -> Entry:
        named = self._named
        converted = convert(found.messages, found.prompt)
        limits.check_size(sum(len(each["content"] or "") for each in converted), limits.LARGEST_RECORD)
        messages = without_echoes(converted)
        self._echoes += len(converted) - len(messages)
        self._formats[found.format, found.field] += 1

        stop_reason = str(record.get("stop_reason") or record.get("outcome.stop_reason"))
        aborted = stop_reason == "aborted" or any(is_true(record.get(field)) for field in _ABORTED)
        failed = found.failed or stop_reason in ("error", "cancelled")
        reward = self._reward_of(record, found, source)
        # What an aborted trace scored is not what it would have scored.
        if failed or (aborted and found.terms):
            reward = None
        step = step_of(record, found, file, named.group)
        group = self._group_of(record, found, step)
        labels = labels_of(record.fields) | call_label(messages) | ({"group": group} if group else {})
        if found.format == TRL:  # Until it generates again, TRL saves the same rollouts at every step.
            labels = {name: text for name, text in labels.items() if name not in ("step", "group")}
        episode = LoggedEpisode(
            task="",
            reward=reward,
            unit=record.need_id(named.unit) if named.unit else as_id(record.get("unit")),
            messages=messages,
            source=source,
            aborted=aborted,
            group=group,
            success=None if reward is None else self._success_of(record),
            labels=labels,
            step=step.number if step else None,
        )

        # A record with a unit was written for doomcut, so its `task` means what it does here.
        ours = bool(episode.unit and not named.unit)
        prompt = [each["content"] for each in takewhile(lambda each: each["role"] != "assistant", messages)]
        clues = Clues(
            source=source,
            file=file,
            fields=self._task_fields(record, found, ours),
            trusted=ours or bool(named.task),
            prompt=digest(prompt),
            scope=found.scope,
        )
        summed = None
        if found.format == TRL and found.terms and len(found.terms) > 1 and not named.reward:
            advantage = as_reward(record.get("advantage"), "advantage")
            summed = Summed(group=(file, group, clues.prompt), terms=found.terms, advantage=advantage or 0)
        return Entry(
            episode=episode,
            clues=clues,
            failed=failed,
            key=record.need_id(named.key) if named.key else None,
            validation=_is_validation(record, found, file),
            summed=summed,
        )

    def _reward_of(self, record: Record, found: Found, source: str) -> float | None:
        named = self._named.reward
        if self._named.joined:
            return None
        if found.terms and not named:
            terms = {name: value for name, value in found.terms.items() if value is not None}
            for name, value in terms.items():
                self.highest_terms[name] = max(value, self.highest_terms.get(name, -math.inf))
            self.reward_fields[" + ".join(map(repr, found.terms))] += 1
            return sum(terms.values()) if terms else None
        fields = [named] if named else [*found.rewards, *REWARDS]
        field = record.first(fields)
        if field:
            self.reward_fields[repr(field)] += 1
            return as_reward(record.get(field), field)
        weights = weights_in(named) if named else {}
        lacking = [field for field in weights if not record.has(field)]
        if weights and not lacking:
            self.reward_fields[repr(named)] += 1
            return weighted_sum(record, weights)
        self.no_reward = self.no_reward or f"{source}: {record.lacks(lacking[0] if lacking else 'reward')}"
        return None

    def _success_of(self, record: Record) -> bool | None:
        """Return the verdict that a record has beside its reward, unless the user has named the reward."""
        field = record.first(_SUCCESS)
        if not field or self._named.reward or record.first(REWARDS) == field:
            return None
        return {"true": True, "1": True, "false": False, "0": False}.get(as_id(record.get(field)).lower())

    def _group_of(self, record: Record, found: Found, step: Step | None) -> str | None:
        named = self._named.group
        field = named or record.first([*found.groups, *GROUPS])
        group = record.need_id(named) if named else as_id(record.get(field) if field else None)
        if group:
            self._group_fields.add(repr(field))
            return group
        if step:
            self._group_fields.add(step.origin)
            return str(step.number)
        return None

    def _task_fields(self, record: Record, found: Found, ours: bool) -> dict[str, str]:
        if self._named.task:
            return {self._named.task: record.need_id(self._named.task)}
        names = found.tasks or (("task", *TASKS) if ours else TASKS)
        ids = {name: as_id(record.get(name)) for name in names}
        # In TRL, `task` is a kind of task, such as "math".
        if found.format == TRL or (found.format == "verifiers" and ids.get("task") == "default"):
            del ids["task"]
        return {name: text for name, text in ids.items() if text}

    def trainer(self) -> str:
        """Name the trainer whose format most of the records have, if it is a trainer's."""
        [((name, _), _)] = self._formats.most_common(1)
        return next((trainer for trainer in ("verl", TRL, "verifiers") if name.startswith(trainer)), "")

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
        if self._padding:
            notes.append(f"Rows with which verl padded a batch are left out ({self._padding:,}).")
        entries = self.entries()
        validation = len(self._whole_entries()) - len(entries)
        if validation:
            first = next(each.episode.source for each in self._entries if each.validation)
            notes.append(
                f"Rollouts of validation are left out, since they are not like those of training "
                f"({validation:,}; the first is {first})."
            )
        failed = sum(each.failed for each in entries)
        if failed:
            notes.append(f"Episodes that ended in an error of the harness have no reward ({failed:,}).")
        return notes


def _is_validation(record: Record, found: Found, file: Path) -> bool:
    if found.format == "verl":
        return bool(_VALIDATION_FOLDER.search(file.parent.name))
    return record.get("run.work.type") == "eval" or bool(_VALIDATION_FILE.search(file.as_posix()))
