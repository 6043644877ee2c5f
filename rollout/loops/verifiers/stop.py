"""Defines the stop condition, and the hook that tells the gate how each episode ended.

verifiers' config can plug in nothing that runs after every reward is in: judges follow the task's rewards,
and an `Env` may add more in `run` or in `finalize`. So loading a stop wraps `Env.run_episode`.
"""

# verifiers lives in a venv of its own.
# pyright: reportMissingImports=false

import time
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import verifiers.v1 as vf

from ...gating.session import warn_once
from ...overrides import check_override
from .keeper import Keeper
from .options import read_options
from .traces import GatedTrace

_running: dict[str, GatedTrace | None] = {}
"""The traces of the episodes in progress, by id. Each is None until a stop first sees it."""


@cache
def stop_named(text: str) -> Callable[..., bool]:
    """verifiers looks its stops up for every rollout, and those of the same text share a gate."""
    options = read_options(text)
    loaded_at = time.time()
    _watch_episodes()
    keeper = Keeper(options)

    def stop(request: vf.Request, trace: vf.Trace) -> bool:
        if not trace.agent.trainable:
            return False
        if not options.gate_eval and getattr(trace.agent.config.client, "type", None) != "train":
            warn_once("Rollouts of verifiers' eval client are not gated; to gate them, set gate_eval=True")
            return False
        if trace.id not in _running:  # nothing would correct its reward
            if trace.timing.start > loaded_at:  # else it is the rollout that loaded this stop
                warn_once(
                    "A rollout runs ungated: it has no Env, or its episode began before the gate loaded"
                )
            return False
        gated = _running[trace.id]
        if gated is None:
            corrects = keeper.gate.settings.mode == "abort"
            gated = GatedTrace(keeper.start(trace.task.key), keeper.success, corrects=corrects)
            _running[trace.id] = gated
        return gated.check(request, trace)

    vars(stop)["keeper"] = keeper
    return stop


@cache
def _watch_episodes() -> None:
    async def watched(*args: Any, on_trace: Callable[[vf.Trace], None] | None = None, **kwargs: Any) -> Any:
        trace_ids: list[str] = []

        def watch_trace(trace: vf.Trace) -> None:
            trace_ids.append(trace.id)
            _running[trace.id] = None
            if on_trace:
                on_trace(trace)

        try:
            episode = await run_episode(*args, on_trace=watch_trace, **kwargs)
            _settle(episode)
            return episode
        finally:  # the sessions of cancelled and of retried rollouts count as lost
            for trace_id in trace_ids:
                del _running[trace_id]

    check_override(watched, vf.Env, name="run_episode", tested="verifiers 0.4")
    run_episode = vf.Env.run_episode
    vf.Env.run_episode = wraps(run_episode)(watched)


def _settle(episode: vf.Episode) -> None:
    trained = [trace for trace in episode.traces if trace.agent.trainable]
    for trace in trained:
        gated = _running.get(trace.id)
        if gated is None:
            continue
        outcome = gated.settle(trace, ok=episode.ok)
        if outcome.aborted and len(trained) > 1:
            warn_once(
                "A trace was aborted in an episode that trains several. If the others' rewards depend on it, "
                "as in self-play, their gradient is biased"
            )
