"""Reads Harbor's trials. Each is a folder that holds one episode, among many files that are not episodes."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .fields import REWARDS, Record, as_list
from .files import naming, plain_name, values

TRAJECTORY = "trajectory.json"
RESULT = "result.json"
_TRIAL_NAME = re.compile(r"(.+)__[A-Za-z0-9]+")
"""Harbor names a trial for its task, with a random suffix."""


def is_trajectory(record: Record) -> bool:
    return isinstance(record.get("steps"), list) and "ATIF" in str(record.get("schema_version"))


def messages_of(steps: list[Any]) -> Iterator[Any]:
    for step in steps:
        if not isinstance(step, dict):
            raise ValueError(f"a step must be an object, not {step!r:.60}")
        yield step | {
            "role": step.get("source"),
            "content": step.get("message"),
            "usage": step.get("metrics"),
        }
        for result in _results(step):
            call = result.get("source_call_id")
            role = "tool" if call or step.get("tool_calls") else "user"
            yield {"role": role, "tool_call_id": call, "content": result.get("content")}


def _results(step: Any) -> list[Record]:
    results = Record(step).get("observation.results") if isinstance(step, dict) else None
    listed = as_list(results or [], "observation.results")
    return [Record(each if isinstance(each, dict) else {}) for each in listed]


def side_files(trajectory: Record, file: Path) -> set[Path]:
    """Return the files of a trajectory's sub-agents and of its continuation, which are parts of it."""
    names = [trajectory.get("continued_trajectory_ref")]
    for step in trajectory.get("steps"):
        for result in _results(step):
            refs = as_list(result.get("subagent_trajectory_ref") or [], "subagent_trajectory_ref")
            names += [ref.get("trajectory_path") for ref in refs if isinstance(ref, dict)]
    # A path may be that of the container in which the agent ran.
    paths = [Path(name) for name in names if isinstance(name, str)]
    return {file.parent / each for path in paths for each in (path, path.name)} - {file}


def continued(trajectory: dict[str, Any], file: Path) -> dict[str, Any]:
    """Add the steps of the files in which a trajectory goes on after its context was shortened."""
    steps = list(Record(trajectory).get("steps"))
    names = {plain_name(file).name}
    part = trajectory
    while part.get("continued_trajectory_ref"):
        name = Path(str(part["continued_trajectory_ref"])).name
        path = _existing(file.with_name(name))
        if name in names or not path:  # The agent may have been stopped before it wrote that file.
            break
        names.add(name)
        part = _object_in(path)
        later = as_list(part.get("steps"), "steps")
        steps += [step for step in later if not (isinstance(step, dict) and step.get("is_copied_context"))]
    return trajectory | {"steps": steps}


def trials_among(files: list[Path]) -> dict[Path, list[Path]]:
    """Return the folder of each trial, with its trajectory, or with one for each of its steps."""
    trials: dict[Path, list[Path]] = {}
    for file in files:
        if plain_name(file).name != TRAJECTORY or file.parent.name != "agent":
            continue
        folder = file.parent.parent
        if folder.parent.name == "steps":
            folder = folder.parent.parent
        known = trials.setdefault(folder, [])
        if all(each.parent != file.parent for each in known):  # else it is a compressed copy
            known.append(file)
    # A trial whose agent left no trajectory has only its result.
    jobs = {folder.parent for folder in trials}
    for file in files:
        if plain_name(file).name == RESULT and file.parent.parent in jobs:
            trials.setdefault(file.parent, [])
    # A trial's artifacts may hold the trials of a job that its agent ran.
    return {folder: found for folder, found in trials.items() if trials.keys().isdisjoint(folder.parents)}


def read_trial(folder: Path, files: list[Path]) -> dict[str, Any] | None:
    """Return a trial as one record, with its task and its result, or None if Harbor did not write it."""
    trajectories = {file: _object_in(file) for file in files}
    if not all(is_trajectory(Record(each)) for each in trajectories.values()):
        return None
    result = Record(_object_in(folder / RESULT))
    if not (files or result.has("trial_name")):
        return None
    order = [each.get("step_name") for each in result.get("step_results") or [] if isinstance(each, dict)]
    places = {name: place for place, name in enumerate(order)}
    files = sorted(files, key=lambda file: places.get(file.parent.parent.name, len(places)))
    steps = [step for file in files for step in continued(trajectories[file], file)["steps"]]
    record = {"schema_version": "ATIF"} | (trajectories[files[0]] if files else {})
    record |= {"steps": steps, "trial_name": folder.name, "continued_trajectory_ref": None}

    named = _TRIAL_NAME.fullmatch(folder.name)
    if result.get("task_name") or named:
        record["task_name"] = result.get("task_name") or (named and named[1])
        record["task_id"] = record["task_name"]
    rewards = result.get("verifier_result.rewards") if result.fields else _verifier_s_rewards(folder)
    record["verifier_result"] = {"rewards": rewards or {}}
    # Harbor grades an agent that ran out of time, but disowns the grade after an outage.
    is_valid = bool(rewards) and result.get("reward_valid") is not False
    record["error"] = not is_valid and bool(rewards or result.get("exception_info"))
    return record


def reward_fields(record: Record) -> tuple[str, ...]:
    """Return where a trial's reward may be. Of several with names of their own, the user must choose."""
    rewards = record.get("verifier_result.rewards")
    if not isinstance(rewards, dict):
        return ()
    names = list(rewards) if len(rewards) == 1 else REWARDS
    return tuple(f"verifier_result.rewards.{name}" for name in names)


def _verifier_s_rewards(folder: Path) -> dict[str, Any]:
    text = folder / "verifier" / "reward.txt"
    rewards = _object_in(text.with_name("reward.json"))
    if rewards or not text.is_file():
        return rewards
    with text.open(errors="replace") as file:
        return {"reward": file.read(100)}


def _existing(path: Path) -> Path | None:
    spellings = (path.with_name(path.name + suffix) for suffix in ("", ".gz", ".bz2", ".xz", ".zst"))
    return next((each for each in spellings if each.is_file()), None)


def _object_in(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, which is empty if there is none."""
    found = _existing(path)
    if not found:
        return {}
    with naming(found.name):
        objects = [value for _, value in values(found)]
    return objects[0] if len(objects) == 1 and isinstance(objects[0], dict) else {}
