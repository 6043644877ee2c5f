"""What a training job does to its workers, done through the job's own `Collector`."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from ...rollout import Collector
from ...rollout.agent.tasks import draw_episodes
from ...rollout.runtime.actors import ActorDied
from .engine import limits, mean_gaps
from .job import Job, ask
from .lines import Line, Skip, gib

if TYPE_CHECKING:
    from .reference import Change

ORPHAN_SECONDS = 30.0
"""How long a killed worker's processes may take to end."""
CPU_ALLOCATION = 2**26
LEAST_RETURNED = 0.8
"""The share of the weights' size that a GPU must get back. The KV cache comes on top."""


def episodes(job: Job) -> list[Line]:
    error = _episode_error(job)
    if error:
        return [Line("FAIL", error)]
    return [Line("pass", f"each worker ran the first turn of an episode of {job.config.env.type}")]


def kill(job: Job) -> list[Line]:
    if job.config.runtime == "local":
        raise Skip("under runtime=local, the worker is the job's own process")
    pool = job.pool
    victim = pool.workers[-1:]
    [node] = ask(victim, "measure", "node")
    [family] = ask(victim, "measure", "family")
    [before] = ask(victim, "held_gpus")
    with suppress(ActorDied):
        ask(victim, "die")
    # Ray starts the worker again in its place, and it loads nothing until it is asked for an episode.
    if pool.call_each("restarting the worker", "measure", [(*victim, "node")], all_needed=True) != [node]:
        raise Skip("Ray restarted the worker on another node, from which the first cannot be seen")
    names = ask(victim, "outliving", family, ORPHAN_SECONDS)[0]
    if names:
        return [Line("FAIL", f"{', '.join(names)} outlived a killed worker by {ORPHAN_SECONDS:g} s")]
    text = f"its {len(family)} process(es) ended"
    deadline = time.monotonic() + ORPHAN_SECONDS
    if before:
        while (returned := _returned([before], ask(victim, "held_gpus"))) < _least(job):
            if time.monotonic() > deadline:
                return [Line("FAIL", f"{text}, but its GPU got only {gib(max(0, returned))} back")]
            time.sleep(0.5)
        text += f", its GPU got {gib(returned)} back"
    job.allow(job.config.workers.start_timeout)
    pool.call("reloading the model", "prepare", job.collector().plan)
    job.allow(0)
    error = None if "episodes" in job.failed else _episode_error(job)
    error = error or _logprob_error(job, "none")
    if error:
        return [Line("FAIL", f"after a worker was killed and restarted, {error}")]
    return [Line("pass", f"a worker was killed: {text}, and it runs episodes again")]


def sleep(job: Job) -> list[Line]:
    from . import machine

    collector = _collector_with(job, "sleep", "wake")
    pool = job.pool
    config = job.config
    before = ask(pool.workers, "held_gpus")
    collector.sleep()
    if not before[0]:
        machine.allocate(["cpu"], CPU_ALLOCATION)
        text = "slept and woke; there is no GPU, so freeing its memory is not checked"
    else:
        returned = _returned(before, ask(pool.workers, "held_gpus"))
        if returned < _least(job):
            remedy = "Take enable_sleep_mode out of engine.options, or give the trainer GPUs of its own."
            text = f"a GPU got {gib(max(0, returned))} back, of at least {gib(_least(job))} in use"
            return [Line("FAIL", text, remedy)]
        size = int(0.9 * returned)
        own = range(config.workers.tensor_parallel)
        if config.workers.devices or config.runtime == "local":
            # This process is where the trainer would be. What torch then caches is for `wake` to free.
            machine.allocate([f"cuda:{index}" for index in config.workers.devices or own], size)
        else:
            for worker in pool.workers:
                ask([worker], "measure", "allocate", [f"cuda:{index}" for index in own], size)
                ask([worker], "empty_cache")
        text = f"slept, a trainer took {gib(size)} of each GPU, and woke"
    collector.wake()
    error = _logprob_error(job, "none")
    if error:
        return [Line("FAIL", f"after waking, {error}")]
    return [Line("pass", text)]


def adapter(job: Job) -> list[Line]:
    from ...rollout.weights.files import write_adapter
    from .changes import lora_factors, lora_rank

    rank = lora_rank(job.config)
    job.collector(engine={"lora_rank": job.config.engine.lora_rank or rank})  # or vLLM would start twice
    collector = _collector_with(job, "load_weights")
    factors = lora_factors(job.skeleton, rank)
    if not factors:
        raise Skip("the model's blocks have no linear layers")
    zeros = {name: each._replace(up=0 * each.up) for name, each in factors.items()}
    with (
        tempfile.TemporaryDirectory(dir=job.scratch) as changed,
        tempfile.TemporaryDirectory(dir=job.scratch) as back,
    ):
        write_adapter(factors, Path(changed))
        write_adapter(zeros, Path(back))
        if collector.workers[0].engine == "vllm" and not collector.config.engine.lora_rank:
            job.allow(job.config.workers.start_timeout)  # it may restart for the adapter
        return [_there_and_back(job, f"a LoRA adapter of rank {rank}", "adapter", changed, back)]


def update(job: Job) -> list[Line]:
    from transformers import AutoModelForCausalLM

    from .changes import perturbed

    collector = _collector_with(job, "load_weights")
    if job.quantised:
        raise Skip("a quantised model is trained through an adapter")
    model: Any = AutoModelForCausalLM.from_pretrained(collector.model_path, **job.config.model.loading)
    original = model.state_dict()
    transfer = job.config.engine.weight_transfer
    what = f"a whole model by {transfer}" if transfer else "a whole model"
    return [_there_and_back(job, what, "perturbed", original | perturbed(model), original)]


def _there_and_back(job: Job, what: str, change: "Change", changed: Any, original: Any) -> Line:
    def send(weights: Any) -> float:
        began = time.monotonic()
        # In doctor's folder, which is removed even if this process has to be killed.
        with patch.object(tempfile, "tempdir", str(job.scratch)):
            job.collector().update_weights(weights)
        job.allow(0)  # each update has the whole time limit
        return time.monotonic() - began

    ask(job.pool.workers, "short")  # fills the caches that an update must clear
    seconds = send(changed)
    samples = ask(job.pool.workers, "short")
    from_new, from_old = (_mismatched(job, samples, each) for each in (change, "none"))
    stale = sorted(from_new.keys() - from_old.keys())
    if stale:
        return Line("FAIL", f"{what} was accepted, but worker {_listed(stale)} still uses the old weights")
    if from_new:
        _skip_if_wrong_from_the_start(job)
        return Line("FAIL", f"after {what}, {_described(from_new)} with the same change")
    send(original)
    error = _logprob_error(job, "none")
    if error:
        return Line("FAIL", f"after {what} was reverted, {error}")
    if len(from_old) < len(samples):
        remedy = "Run doctor with sampling.temperature=1, sampling.top_p=1 and sampling.top_k=null."
        return Line("warn", f"{what} changed the replies too little to tell whether it arrived", remedy)
    text = f"{what} reached {len(samples)} worker(s) in {seconds:.1f} s, and was reverted"
    return Line("pass", text, facts={"update_seconds": seconds})


def _collector_with(job: Job, *methods: str) -> Collector:
    collector = job.collector()
    for method in methods:
        if not getattr(collector.workers[0].capabilities, method):
            if method != "load_weights" and job.config.training.sleep:
                raise RuntimeError(f"the job has training.sleep, but its engine has no method {method}")
            raise Skip(f"the engine has no method {method}")
    return collector


def _episode_error(job: Job) -> str | None:
    """What went wrong with one episode for each worker."""
    collector = job.collector()
    finished = list(collector.play(draw_episodes(collector.config, range(len(collector.workers)))))
    return next((f"an episode failed: {episode.error}" for episode in finished if episode.error), None)


def _logprob_error(job: Job, change: "Change") -> str | None:
    mismatched = _mismatched(job, ask(job.pool.workers, "short"), change)
    if mismatched:
        _skip_if_wrong_from_the_start(job)
        return _described(mismatched)
    return None


def _mismatched(job: Job, samples: list[Any], change: "Change") -> dict[int, float]:
    """The workers whose log-probabilities are not those of transformers with that change."""
    gaps = mean_gaps(job.compare(samples, change))
    return {worker: gap for (worker, _), gap in gaps.items() if gap > limits(job).logprob}


def _skip_if_wrong_from_the_start(job: Job) -> None:
    if {"cold-logprobs", "warm-logprobs"} & job.failed:
        job.stop()
        raise Skip("it relies on the log-probabilities, which are wrong from the start")


def _described(mismatched: dict[int, float]) -> str:
    return f"worker {_listed(list(mismatched))} is {max(mismatched.values()):.2g} nats from transformers"


def _listed(workers: list[int]) -> str:
    return ", ".join(map(str, workers))


def _returned(before: list[list[Any]], after: list[list[Any]]) -> int:
    """The least that a GPU's free memory has grown."""
    pairs = (pair for own in zip(before, after, strict=True) for pair in zip(*own, strict=True))
    return min(new.free - old.free for old, new in pairs)


def _least(job: Job) -> float:
    weights = job.served_bytes(job.collector().workers[0].engine, on_gpu=True)
    return LEAST_RETURNED * weights / job.config.workers.tensor_parallel
