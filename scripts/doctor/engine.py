"""The checks of a running engine: its start, its replies, its hidden states and its speed."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from .job import Compared, Job, ask
from .lines import Line, Skip
from .traffic import Sample


@dataclass(frozen=True)
class Limits:
    state: float
    """The relative error of an activation. In bfloat16 it is about 0.02, and a neighbouring layer's 0.3."""
    logprob: float
    """The mean absolute difference, in nats, over one worker's requests of one kind."""


EXACT = Limits(5e-3, 2e-3)
HALF = Limits(0.1, 0.15)
QUANTISED = Limits(0.4, 0.5)

GPU_TAP_WARNING = 0.03
GPU_TAP_LIMIT = 0.25
"""Shares of the tokens a second that the tap may cost."""
LOOSE_TAP_LIMIT = 0.75
"""For a CPU, which others share, and for the observer, which is a second model."""


def limits(job: Job) -> Limits:
    rounded = job.quantised or job.config.engine.options.get("kv_cache_dtype", "auto") != "auto"
    if rounded:
        chosen = QUANTISED
    elif job.dtype == "float32":
        chosen = EXACT
    else:
        chosen = HALF
    return Limits(chosen.state, chosen.logprob / min(1, job.config.sampling.temperature))


def start(job: Job) -> list[Line]:
    job.stop()
    began = time.monotonic()
    info = job.start().workers
    seconds = time.monotonic() - began
    described = ask(job.pool.workers, "describe")
    text = f"{info[0].engine} on {info[0].device} in {seconds:.0f} s"
    facts = {"start_seconds": seconds, "workers": described}
    kinds = {f"{each.engine} on {each.device}" for each in info}
    if len(kinds) > 1:
        remedy = "Set engine.type and engine.device, so that the worker that differs says what it lacks."
        return [Line("FAIL", f"the workers run {' and '.join(sorted(kinds))}", remedy, facts)]
    if not described[0]:
        return [Line("pass", f"{text}; it has no method describe", facts=facts)]
    modes = sorted({each["graph_mode"] for each in described})
    prefill, room = (min(each[key] for each in described) for key in ("prefill_tokens", "kv_tokens"))
    text += f"; graph mode {' and '.join(modes)}, {prefill:,} prefill tokens a pass, {room:,} KV tokens"
    context = job.config.limits.context_tokens
    slots = job.collector().config.workers.slots
    more = "Raise engine.gpu_memory or workers.tensor_parallel, or lower"
    if room < context:
        remedy = f"{more} limits.context_tokens."
        return [Line("FAIL", f"{text}: less than one episode's {context:,}", remedy, facts)]
    if room < context * slots / 4:
        text += f": episodes past {room // slots:,} tokens will preempt each other"
        return [Line("warn", text, f"{more} workers.slots.", facts)]
    if (info[0].engine, info[0].device) == ("vllm", "cuda") and {"eager", "compiled"} & set(modes):
        remedy = (
            "Decoding is slow without them. Take enforce_eager and compilation_config out of engine.options."
        )
        return [Line("warn", f"{text}: no CUDA graphs", remedy, facts)]
    return [Line("pass", text, facts=facts)]


def requests(job: Job) -> list[Line]:
    answers = _answers(job)
    for worker, (samples, _) in enumerate(answers):
        for sample in samples:
            problem = _malformed(sample)
            if problem:
                return [Line("FAIL", f"worker {worker} answered a {sample.kind} request with {problem}")]
    counts = Counter(sample.kind for sample in answers[0][0])
    hits = min(
        sum(s.kind == "prefix" and s.generation.prefilled_tokens < len(s.request.token_ids) for s in samples)
        for samples, _ in answers
    )
    preempted = None if answers[0][1] is None else min(count or 0 for _, count in answers)
    longest = max(len(sample.request.token_ids) for sample in answers[0][0])
    parts = [
        f"{counts['mixed']} mixed requests",
        f"a chunked prompt of {longest:,} tokens" if counts["chunked"] else "no prompt can exceed a pass",
        f"{hits} prefix hits",
        "no preemption can be forced" if preempted is None else f"{preempted} preempted",
    ]
    text = ", ".join(parts)
    facts = {"requests": counts, "prefix_hits": hits, "preempted": preempted}
    if not hits:
        remedy = "Every turn will compute its whole conversation again. Turn the engine's prefix cache on."
        return [Line("warn", text, remedy, facts)]
    if preempted == 0:
        return [Line("warn", text, "The replies ended before their preemption; run doctor again.", facts)]
    return [Line("pass", text, facts=facts)]


def tap(job: Job) -> list[Line]:
    if not job.layers:
        raise Skip("the job has gate.mode=off, so it reads no hidden states")
    limit = limits(job).state
    states = [(each, layer) for each in _compared(job) for layer in each.gap.states]
    wrong = [(e, layer) for e, layer in states if e.gap.states[layer] > limit or layer in e.gap.mistaken]
    worst, layer = max(wrong or states, key=lambda pair: pair[0].gap.states[pair[1]])
    error = worst.gap.states[layer]
    facts = {"limit": limit, "worst": error, "wrong": Counter(each.sample.kind for each, _ in wrong)}
    if not wrong:
        layers = ", ".join(map(str, job.layers))
        return [Line("pass", f"within {error:.1g} of transformers at layer(s) {layers}", facts=facts)]
    text = f"{len(wrong)} of {len(states)} activations are wrong, in {', '.join(facts['wrong'])} requests; "
    text += f"layer {layer} on worker {worst.worker} is "
    text += f"off by {error:.2g} (limit {limit:g})" if np.isfinite(error) else "missing or not finite"
    if layer in worst.gap.mistaken:
        text += f", and looks like {worst.gap.mistaken[layer]}"
    return [Line("FAIL", text, facts=facts)]


def logprobs(job: Job) -> list[Line]:
    gaps = mean_gaps(_compared(job))
    limit = limits(job).logprob
    (worker, kind), worst = max(gaps.items(), key=lambda item: item[1])
    facts = {"limit": limit, "gaps": {f"{kind} on {worker}": gap for (worker, kind), gap in gaps.items()}}
    if worst <= limit:
        return [Line("pass", f"within {worst:.1g} nats of transformers on average", facts=facts)]
    text = f"{kind} requests on worker {worker} are {worst:.2g} nats from transformers (limit {limit:g})"
    return [Line("FAIL", text, facts=facts)]


def mean_gaps(compared: list[Compared]) -> dict[tuple[int, str], float]:
    """Return the mean difference of log-probabilities, by worker and kind of request."""
    gaps = defaultdict(list)
    for each in compared:
        gaps[each.worker, each.sample.kind] += each.gap.logprobs
    return {key: float(np.mean(values)) for key, values in gaps.items()}


def speed(job: Job) -> list[Line]:
    info = job.collector().workers[0]
    observed = job.config.engine.activations == "observer"
    tokens, seconds = (64, 2.0) if info.device == "cuda" else (8, 0.2)

    def rates(*settings: tuple[int, ...]) -> list[float]:
        """The best of four turns each, since the first warms up and any may be disturbed."""
        turns = [
            [sum(ask(job.pool.workers, "speed", layers, tokens, seconds)) for layers in settings]
            for _ in range(4)
        ]
        return np.max(turns, axis=0).tolist()

    if not job.layers:
        return [Line("pass", f"{rates(())[0]:,.0f} tokens a second; the job reads no hidden states")]
    if info.capabilities.tapped_layers:  # the tap is compiled in, so only another engine is without it
        [on] = rates(job.layers)
        job.start(gate={"mode": "off"})
        [off] = rates(())
        job.stop()
    else:
        on, off = rates(job.layers, ())
    cost = 1 - on / off
    facts = {"tokens_a_second_on": on, "tokens_a_second_off": off}
    name = "observer" if observed else "tap"
    text = f"{on:,.0f} tokens a second with the {name} on, and {off:,.0f} with it off ({-cost:+.1%})"
    strict = info.device == "cuda" and not observed
    if cost > (GPU_TAP_LIMIT if strict else LOOSE_TAP_LIMIT):
        return [Line("FAIL", text, facts=facts)]
    return [Line("warn" if strict and cost > GPU_TAP_WARNING else "pass", text, facts=facts)]


def _answers(job: Job) -> list[tuple[list[Sample], int | None]]:
    workers = job.pool.workers
    if "answers" not in job.kept:
        job.kept["answers"] = ask(workers, "requests", job.layers)
    return job.kept["answers"]


def _compared(job: Job) -> list[Compared]:
    if "compared" not in job.kept:
        job.kept["compared"] = job.compare([samples for samples, _ in _answers(job)])
    return job.kept["compared"]


def _malformed(sample: Sample) -> str | None:
    request = sample.request
    reply = sample.generation.token_ids
    if len(sample.generation.logprobs) != len(reply):
        return f"{len(reply)} tokens and {len(sample.generation.logprobs)} log-probabilities"
    if request.stop_tokens.intersection(reply[:-1]):
        return "tokens after a stop token"
    stopped = bool(request.stop_tokens.intersection(reply[-1:]))
    if len(reply) > request.max_tokens or (len(reply) < request.max_tokens and not stopped):
        return f"{len(reply)} tokens, where max_tokens was {request.max_tokens}"
    return None
