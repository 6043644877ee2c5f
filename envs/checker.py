"""Runs a few steps of an environment without a model, and explains what is wrong with it."""

import random
import traceback
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

from .contract import Answer
from .hosting import EnvError, Host, describe
from .prompt import ANY_TEXT
from .suite import Suite
from .tools import ToolSuite

STEPS = 6
CALL_SECONDS = 300.0
QUIET_CLOSE_SECONDS = 10.0
NONSENSE = ("xyzzy", 'é ] " {0} \\ 99999999999999999999', "-1")
"""A policy will say anything."""


@dataclass(frozen=True)
class Finding:
    fatal: bool
    """True for a problem that would make episodes fail or mislead; false for advice."""
    message: str
    """What is wrong, and what to do."""


class _BrokenError(Exception):
    """Ends the check, since the rest depends on what failed."""


def check_suite(suite: Suite, needs_actions: bool = False) -> list[Finding]:
    """What `doomcut check` runs: a few steps of the first tasks of `config.env`, with no model and no Ray.

    It finds wrong signatures and return values, exceptions, episodes that do not follow from their seed,
    state shared between instances, parsers that raise, and examples that do not parse. With `needs_actions`,
    a missing `info["actions"]` is a problem too.
    """
    findings: list[Finding] = []
    try:
        host = Host(suite)  # a worker does not import it on a main thread either
        try:
            _call(host, "loading the environment", "check")
        finally:
            _close(host, quietly=True)
        with _doing("loading the environment"):
            suite.rules()
            tasks = list(suite.task_names()[:3])
        if isinstance(suite, ToolSuite):  # any text is a final answer, which puts its reward to the test
            _run(suite, tasks, valid_actions=False)
            return findings
        for finding in _check_episodes(suite, tasks, needs_actions):
            findings.append(finding)
        findings += _check_prompt(suite)
    except _BrokenError as error:
        findings.append(Finding(True, str(error)))
    return findings


def _check_episodes(suite: Suite, tasks: list[str], needs_actions: bool) -> Iterator[Finding]:
    [alone] = _run(suite, tasks[:1], valid_actions=True)
    if _run(suite, tasks[:1], valid_actions=True) != [alone]:
        yield Finding(
            True,
            "two runs with the same seed, task and actions gave different results, so the episodes of a "
            "group would not face the same task: "
            "call super().reset(seed=seed), draw from self.np_random, and keep no state between instances",
        )
    elif _run(suite, [tasks[0], tasks[-1], tasks[0]], valid_actions=True)[0] != alone:
        yield Finding(
            True,
            "an episode gave other results when it ran beside others, as it will on a worker: "
            "keep state and randomness in the instance, not in the class or the module",
        )
    elif suite.isolation == "thread" and _seeds_globals(suite, tasks[0]):
        yield Finding(
            True,
            "the environment seeds the global `random` or `numpy.random`, which all the episodes on a worker "
            "share, so they would disturb each other: draw from self.np_random, or set env.isolation=process",
        )
    if alone[0].actions is None:
        yield Finding(
            needs_actions,
            "reset gives no list of valid actions in info['actions']; only "
            "sampling.constrain=actions needs one",
        )
    nonsense = _run(suite, tasks, valid_actions=False)
    if not any(answer.rejected for answers in nonsense for answer in answers):
        yield Finding(
            False,
            "step did not set info['rejected'] for any nonsense action; set it to True when an action is "
            "refused, so that the gate can see the policy's mistakes",
        )
    if len(tasks) > 1 and all(answers == nonsense[0] for answers in nonsense):
        yield Finding(
            False,
            f"the tasks {tasks} all gave the same results to a few nonsense actions. If they should differ "
            "so early, check that reset reads options['task']",
        )


def _seeds_globals(suite: Suite, task: str) -> bool:
    """Whether an episode leaves a global generator in one state, from wherever that started."""
    saved = (random.getstate(), np.random.get_state())
    states = []
    try:
        for seed in (101, 102):
            random.seed(seed)
            np.random.seed(seed)
            _run(suite, [task], valid_actions=True)
            states.append((random.random(), np.random.random()))
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
    return any(first == second for first, second in zip(*states, strict=True))


def _run(suite: Suite, tasks: list[str], valid_actions: bool) -> list[list[Answer]]:
    """An instance for each task, all with one seed, taking turns. Each is hosted as it is in a worker."""
    with ExitStack() as cleanup:
        hosts = [Host(suite) for _ in tasks]
        for host in hosts:
            cleanup.push(lambda failed, *_, host=host: _close(host, quietly=bool(failed)))
        episodes: list[list[Answer]] = []
        for host, task in zip(hosts, tasks, strict=True):
            _call(host, "creating the environment", "make")
            episodes.append([_call(host, f"reset(seed=1, options={{'task': {task!r}}})", "reset", task, 1)])
        for number, action in enumerate(islice(cycle(NONSENSE), STEPS)):
            for host, answers in zip(hosts, episodes, strict=True):
                if answers[-1].terminated or answers[-1].truncated:
                    continue
                offers = [sorted(answer.actions) for answer in answers if answer.actions and valid_actions]
                chosen = offers[-1][-number % len(offers[-1])].replace(ANY_TEXT, "a") if offers else action
                answers.append(_call(host, f"step({chosen!r})", "step", chosen))
        return episodes


def _call(host: Host, what: str, method: str, *arguments: object) -> Any:
    try:
        return host.submit(method, *arguments).result(CALL_SECONDS)
    except TimeoutError:
        host.interrupt()
        raise _BrokenError(f"{what} did not return in {CALL_SECONDS:g} s") from None
    except EnvError as error:
        cause = f"{error} ({error.place})" if error.place else str(error).partition(": ")[2] or error
        raise _BrokenError(f"{what} failed: {cause}") from error


def _close(host: Host, quietly: bool) -> None:
    if quietly:
        wait([host.submit("close")], QUIET_CLOSE_SECONDS)
    else:
        _call(host, "close()", "close")


def _check_prompt(suite: Suite) -> list[Finding]:
    prompt = suite.build_prompt()
    findings = []
    for reply in ("", *NONSENSE):
        with _doing(f"parsing the malformed reply {reply!r}, which should return None,"):
            suite.parse(reply, prompt)
    for _, reply in prompt.examples:
        with _doing(f"parsing the example {reply!r}"):
            if suite.parse(reply, prompt) is None:
                findings.append(Finding(True, f"the example reply {reply!r} does not parse"))
    keyword = {"react": "Action:", "json": "action", "bare": ""}[prompt.action_format]
    shown = " ".join(message["content"] for message in prompt.messages())
    if keyword not in shown and not getattr(suite, "parser", None):
        advice = (
            f"the prompt never asks for the {prompt.action_format} format; put {{format}} in env.instructions"
        )
        findings.append(Finding(False, advice))
    return findings


@contextmanager
def _doing(what: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        ours = frame.filename.startswith(__file__.removesuffix("checker.py"))
        cause = error if ours else f"{describe(error)} ({frame.filename}, line {frame.lineno})"
        raise _BrokenError(f"{what} failed: {cause}") from error
