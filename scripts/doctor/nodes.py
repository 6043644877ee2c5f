"""The checks that need no engine: the model's files, the workers' places, and each node."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from ...rollout.runtime.actors import Actor
from .job import Job, ask
from .lines import Line, Skip, gib

if TYPE_CHECKING:
    from .machine import Cuda, Gpu

CACHE_BYTES = 2**30
"""Room in TMPDIR for compiled kernels and Ray's logs."""
NO_GPU = "it needs a GPU, and the job uses none here"


def model(job: Job) -> list[Line]:
    from ...rollout.agent.loading import load_chat

    load_chat(job.config, job.policy.source)
    kind = type(job.skeleton).__name__
    count = job.skeleton.num_parameters()
    text = f"{kind} with {count / 1e6:,.1f}M parameters and {job.policy.depth} layers, in {job.policy.dtype}"
    facts = {"architecture": kind, "parameters": count, "quantised": job.quantised, "tapped": job.layers}
    return [Line("pass", text, facts=facts)]


def workers(job: Job) -> list[Line]:
    from . import machine

    actors = job.idle_workers().workers
    hosts = _names(actors)
    packages = ask(actors, "measure", "packages")
    facts = {"packages": dict(zip(hosts, packages, strict=True))}
    for name in ("doomcut", "transformers", "vllm", "torch"):
        versions = {each.get(name, "none") for each in packages}
        # The driver may do without vLLM and a GPU, but it pickles doomcut's classes for the workers.
        if name == "doomcut":
            versions.add(machine.packages().get(name, "none"))
        if len(versions) > 1:
            text = f"the machines have different versions of {name}: {', '.join(sorted(versions))}"
            status = "FAIL" if name == "doomcut" else "warn"
            return [Line(status, text, "Install the same packages on every node.", facts)]
    where = ", ".join(f"{count} on {host}" for host, count in Counter(hosts).items())
    return [Line("pass", f"{where}, with runtime={job.config.runtime}", facts=facts)]


def _names(actors: list[Actor]) -> list[str]:
    """Return the name of each actor's node."""
    nodes = ask(actors, "measure", "node")
    namesakes = Counter(host for host, _ in set(nodes))
    return [host if namesakes[host] == 1 else f"{host}/{node[:6]}" for host, node in nodes]


def on_each_node(check: Callable[[Job, list[Actor]], Line]) -> Callable[[Job], list[Line]]:
    """`check` is given one node's workers. A node on which it raises does not hide the others."""

    def lines(job: Job) -> list[Line]:
        actors = job.idle_workers().workers
        nodes = defaultdict(list)
        found = []
        for actor, host in zip(actors, _names(actors), strict=True):
            nodes[host].append(actor)
        for host, own in nodes.items():
            try:
                line = check(job, own)
            except Skip as reason:
                line = Line("skip", str(reason))
            except RuntimeError as error:
                line = Line("FAIL", str(error))
            found.append(replace(line, text=f"{host}: {line.text}"))
        return found

    return lines


def _choices(job: Job, actors: list[Actor]) -> tuple[str, str]:
    """A node's device and engine. One with a bad driver has neither, and need not fail again for that."""
    try:
        return ask(actors[:1], "choices")[0]
    except RuntimeError:
        if "driver" in job.failed:
            raise Skip("driver failed") from None
        raise


@on_each_node
def driver(job: Job, actors: list[Actor]) -> Line:
    if job.config.engine.device in ("cpu", "mps"):
        raise Skip(NO_GPU)
    workers = job.config.workers
    seat = job.idle_workers().seats[0]
    wanted = job.config.engine.device == "cuda" or workers.gpus or workers.devices or seat.gpus
    [cuda] = ask(actors[:1], "measure", "cuda")
    return replace(judge_driver(cuda, bool(wanted or workers.tensor_parallel > 1)), facts=asdict(cuda))


def judge_driver(cuda: "Cuda", wanted: bool) -> Line:
    ours = cuda.torch_version
    theirs = cuda.driver_version
    on_cpu = "To run on the CPU, set engine.device=cpu."
    if cuda.usable:
        return Line("pass", f"torch is built for CUDA {ours}, and the driver runs {theirs or 'it'}")
    if cuda.complaint:
        remedy = f"Reinstall the NVIDIA driver, or reboot if it was just upgraded. {on_cpu}"
        return Line("FAIL", f"nvidia-smi fails: {cuda.complaint}", remedy)
    if not theirs:
        if not wanted:
            raise Skip("it needs a GPU, and there is none here, so the job would run on the CPU")
        remedy = f"Use a machine with a GPU; start a container with `--gpus all`. {on_cpu}"
        return Line("FAIL", "the job asks for a GPU, and there is no NVIDIA driver", remedy)
    if not ours:
        remedy = f"Install a torch that is built for CUDA {theirs} or older. {on_cpu}"
        return Line("FAIL", f"the driver runs CUDA {theirs}, but this torch is built without CUDA", remedy)
    if int(ours.split(".")[0]) > int(theirs.split(".")[0]):  # a driver runs every minor version of its major
        remedy = f"Upgrade the NVIDIA driver, or install a torch and a vLLM built for CUDA {theirs} or older."
        return Line("FAIL", f"torch is built for CUDA {ours}, but the driver runs at most {theirs}", remedy)
    remedy = (
        f"Check CUDA_VISIBLE_DEVICES, and on an NVSwitch machine that nvidia-fabricmanager runs. {on_cpu}"
    )
    return Line("FAIL", f"the driver runs CUDA {theirs}, but torch can use no GPU", remedy)


@on_each_node
def matmul(job: Job, actors: list[Actor]) -> Line:
    device, _ = _choices(job, actors)
    dtype = job.config.model.dtype
    if dtype == "auto":
        dtype = job.policy.dtype if device == "cuda" and "model" not in job.failed else "float32"
    count = job.config.workers.tensor_parallel
    places = [f"cuda:{index}" for index in range(count)] if device == "cuda" else [device]
    errors = [error for place in places for error in ask(actors, "measure", "matmul_error", place, dtype)]
    wrong = [error for error in errors if not error < (2e-3 if dtype == "float32" else 2e-2)]
    text = f"a product in {dtype} on {device} has a relative error of {max(wrong or errors):.1g}"
    return Line("FAIL" if wrong else "pass", text, facts={"errors": errors})


@on_each_node
def gpus(job: Job, actors: list[Actor]) -> Line:
    _choices(job, actors)
    return judge_gpus(job, ask(actors, "held_gpus"))


def judge_gpus(job: Job, held: list[list["Gpu"]]) -> Line:
    """`held` are the GPUs of each worker on one node."""
    workers = job.config.workers
    share = job.idle_workers().seats[0].share
    if not any(held):
        raise Skip(NO_GPU)
    facts = {"workers": [[asdict(gpu) for gpu in own] for own in held]}
    fewest = min(map(len, held))
    if fewest < workers.tensor_parallel:
        return Line(
            "FAIL", f"a worker sees {fewest} GPU(s), and needs {workers.tensor_parallel}", facts=facts
        )
    users = Counter(gpu.uuid for own in held for gpu in own)
    text = f"{len(held)} worker(s) on {len(users)} x {held[0][0].name}"
    most = max(users.values())
    if most * share > 1.001:
        return Line(
            "FAIL", f"{text}: {most} have the same GPU, and each expects {share:.0%} of it", facts=facts
        )
    if most > 1 and not (workers.gpus or workers.devices):
        remedy = "One worker with more slots is faster: lower workers.count, and raise workers.slots."
        return Line("warn", f"{text}: {most} share a GPU", remedy, facts)
    return Line("pass", text, facts=facts)


@on_each_node
def memory(job: Job, actors: list[Actor]) -> Line:
    _, engine = _choices(job, actors)
    [free] = ask(actors[:1], "measure", "free_memory")
    held = [gpu for own in ask(actors, "held_gpus") for gpu in own]
    return judge_memory(job, engine, free, held, count=len(actors))


def judge_memory(job: Job, engine: str, free: int, held: list["Gpu"], count: int) -> Line:
    """`held` has a GPU once for each of the `count` workers that uses it."""
    config = job.config
    users = Counter(gpu.uuid for gpu in held)
    weights = job.served_bytes(engine, bool(held))
    facts = {"free": free, "weights": weights, "gpus": [asdict(gpu) for gpu in held]}
    busy = None
    for gpu in held:
        wanted = users[gpu.uuid] * weights / config.workers.tensor_parallel
        text = f"{gpu.name} has {gib(gpu.free)} free of {gib(gpu.total)}"
        if gpu.free < wanted:
            remedy = "End what else uses the GPU (see nvidia-smi), or raise workers.tensor_parallel."
            return Line("FAIL", f"{text}, and the weights take {gib(wanted)}", remedy, facts)
        part = users[gpu.uuid] * config.engine.gpu_memory * job.idle_workers().seats[0].share
        if engine == "vllm" and gpu.free < part * gpu.total:
            remedy = "End what else uses the GPU (see nvidia-smi), or lower engine.gpu_memory."
            busy = Line("warn", f"{text}, and vLLM is to take {gib(part * gpu.total)}", remedy, facts)
    # Workers on a GPU load through the host, and put their weights there to sleep.
    wanted = count * weights if config.training.sleep or not held else weights
    text = f"the host has {gib(free)} free"
    if free < wanted:
        return Line("FAIL", f"{text}, and the weights of {count} worker(s) need {gib(wanted)}", facts=facts)
    text += f", and each GPU at least {gib(min(gpu.free for gpu in held))}" if held else ""
    return busy or Line("pass", f"{text}; the weights take {gib(weights)}", facts=facts)


@on_each_node
def compiler(job: Job, actors: list[Actor]) -> Line:
    [problem] = ask(actors[:1], "measure", "compiler_problem")
    if not problem:
        return Line("pass", "C and C++ compilers build a Python extension")
    if job.config.engine.type == "vllm" or _choices(job, actors)[1] == "vllm":
        return Line("FAIL", problem)
    return Line("warn", f"{problem}; this engine needs none, but vLLM and torch.compile do")


def tmpdir(job: Job) -> list[Line]:
    """The driver writes each update there, beside the last, and a node that cannot see it keeps a copy."""
    from . import machine

    def judge(folder: str, free: int, problem: str | None) -> Line:
        facts = {"folder": folder, "free": free}
        if problem:
            return Line("FAIL", f"TMPDIR ({folder}) cannot be written: {problem}", facts=facts)
        text = f"TMPDIR ({folder}) has {gib(free)} free"
        wanted = 2 * job.weight_bytes + CACHE_BYTES
        if free >= wanted:
            return Line("pass", text, facts=facts)
        return Line(
            "FAIL", f"{text}, and caches and two updates of the weights take {gib(wanted)}", facts=facts
        )

    lines = on_each_node(lambda _, actors: judge(*ask(actors[:1], "measure", "scratch_room")[0]))(job)
    if machine.node() not in ask(job.idle_workers().workers, "measure", "node"):
        own = judge(*machine.scratch_room())
        lines.append(replace(own, text=f"the driver: {own.text}"))
    return lines
