"""Lists doctor's checks with their remedies and their dependencies, and runs them in order."""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from . import engine, nodes, training
from .job import Job
from .lines import Line, Result, Skip


@dataclass(frozen=True)
class Check:
    run: Callable[[Job], list[Line]]
    remedy: str
    after: tuple[str, ...] = ()
    """It is skipped if one of these has failed."""
    needs: str | None = None
    """Likewise, and choosing this check chooses that one too."""
    reads_only: bool = False
    """Whether its failure leaves the workers fit for the next check."""


_READY = ("model", "workers", "driver", "memory")
_RUNNING = (*_READY, "cold-start", "warm-start")
_REPORT = "report it with doctor's JSON file"


def _of_start(name: str, needs: str | None) -> dict[str, Check]:
    stale = " If only the warm start fails, set VLLM_DISABLE_COMPILE_CACHE=1." if needs else ""
    return {
        f"{name}-start": Check(
            engine.start,
            f"The engine's own error is in the JSON file. Try engine.type=transformers.{stale}",
            _READY,
            needs,
        ),
        f"{name}-requests": Check(
            engine.requests,
            f"If memory ran out, lower workers.slots. Otherwise try another engine.type, and {_REPORT}.",
            needs=f"{name}-start",
        ),
        f"{name}-tap": Check(
            engine.tap,
            f"Set engine.activations=observer, and {_REPORT}.{stale}",
            needs=f"{name}-requests",
            reads_only=True,
        ),
        f"{name}-logprobs": Check(
            engine.logprobs,
            f"Try another model.dtype or engine.type, and {_REPORT}.{stale}",
            needs=f"{name}-requests",
            reads_only=True,
        ),
    }


CHECKS = {
    "model": Check(
        nodes.model,
        "Correct model.name. For a gated model log in with `hf auth login`; offline, use a folder.",
    ),
    "workers": Check(
        nodes.workers,
        "Fit workers.count and workers.tensor_parallel to the cluster, and check ray.address.",
    ),
    "driver": Check(nodes.driver, "See that nvidia-smi answers on that node, and reboot it if not."),
    "matmul": Check(
        nodes.matmul,
        "Install a torch built for this GPU, or set model.dtype to a type that it has. "
        "A wrong result means faulty hardware: use another machine.",
    ),
    "gpus": Check(
        nodes.gpus,
        "Let Ray give out the GPUs: unset RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES, and check "
        "CUDA_VISIBLE_DEVICES and --num-gpus where the node was started.",
    ),
    "memory": Check(nodes.memory, "Lower workers.count, or use a smaller model or model.dtype."),
    "compiler": Check(
        nodes.compiler,
        "Install gcc, g++ and Python's headers (Debian: build-essential python3-dev), or set CC and CXX.",
    ),
    "tmpdir": Check(nodes.tmpdir, "Set TMPDIR to a short path that can be written, on a disk with room."),
    **_of_start("cold", None),
    **_of_start("warm", "cold-start"),
    "episodes": Check(
        training.episodes,
        "Run `doomcut check` on the config, and give every node the environment's code and data.",
        _RUNNING,
    ),
    "kill": Check(
        training.kill,
        "Upgrade Ray, since older releases leave a dead worker's children running. "
        "A custom engine must end its processes when their parent dies.",
        _RUNNING,
    ),
    "sleep": Check(
        training.sleep,
        "Lower engine.gpu_memory, or unset training.sleep and give the trainer GPUs of its own.",
        _RUNNING,
    ),
    "update": Check(
        training.update,
        "Do not train with this engine. If engine.weight_transfer is set, run with NCCL_DEBUG=INFO to see "
        "why, or unset it to send files.",
        _RUNNING,
    ),
    "speed": Check(
        engine.speed,
        "Run it again on an idle machine. If the cost stays, name fewer probes.layers.",
        _RUNNING,
    ),
    # Last, since an engine that serves an adapter is slower than the one that `speed` compares it with.
    "adapter": Check(
        training.adapter,
        f"Merge the adapter in the trainer and send the whole model, and {_REPORT}.",
        _RUNNING,
    ),
}


def chosen(only: Iterable[str] = ()) -> list[str]:
    """The names in `only` and those that they need, in their order; all if it is empty."""
    wanted: set[str] = set()
    for name in only:
        if name not in CHECKS:
            raise ValueError(f"there is no check {name!r}; the checks are {', '.join(CHECKS)}")
        each: str | None = name
        while each:
            wanted.add(each)
            each = CHECKS[each].needs
    return [name for name in CHECKS if name in wanted or not wanted]


def examine(names: list[str], run: Callable[[str, set[str]], Result]) -> Iterator[Result]:
    """`run` makes one check, and is told which have failed."""
    failed: set[str] = set()
    causes: dict[str, str] = {}
    """For a check that failed or could not be tried: the failure behind that."""
    for name in names:
        check = CHECKS[name]
        cause = next((causes[each] for each in (*check.after, check.needs) if each in causes), None)
        if cause:
            causes[name] = cause
            yield Result(name, [Line("skip", f"{cause} failed")])
            continue
        began = time.monotonic()
        result = run(name, failed)
        if result.failed:
            failed.add(name)
            causes[name] = name
        lines = [
            replace(line, remedy=line.remedy or check.remedy) if line.status in ("FAIL", "warn") else line
            for line in result.lines
        ]
        yield replace(result, lines=lines, seconds=time.monotonic() - began)


def run_check(job: Job, name: str, failed: set[str]) -> Result:
    """Run a check here. A failure may leave the workers in any state, so the next check gets new ones."""
    job.failed = set(failed)
    check = CHECKS[name]
    try:
        if job.spoilt:
            job.stop()
        result = Result(name, check.run(job))
        job.spoilt = result.failed and not check.reads_only
        return result
    except Skip as reason:
        return Result(name, [Line("skip", str(reason))])
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        job.spoilt = True
        cause = str(error) if isinstance(error, RuntimeError | ValueError) else ""
        return Result(name, [Line("FAIL", " ".join(cause.split()) or repr(error))])
