"""## The checks

Each item says what makes the check fail. Those from `driver` to `tmpdir` print a line for each node with a
worker.

- `model`: the model's config, tokenizer or chat template cannot be read.
- `workers`: the workers cannot be placed, or have another version of doomcut. Different versions of torch,
  transformers or vLLM give a warning.
- `driver`: the job asks for a GPU, or the node has one, and torch cannot use it.
- `matmul`: a matrix product on a worker's device, in the model's dtype, differs from float64.
- `gpus`: a worker has too few GPUs, or one that another worker also counts on.
- `memory`: the host or a GPU has no room for the weights. Less free than `engine.gpu_memory` gives a warning.
- `compiler`: C or C++ cannot build a Python extension, as vLLM must. With another engine, it only warns.
- `tmpdir`: `TMPDIR` is not writable, or has no room for two copies of the weights plus 1 GiB.
- `cold-start`, `warm-start`: the engine does not start, or its KV cache cannot hold one episode. A small
  cache, or vLLM without CUDA graphs, gives a warning.
- `cold-requests`, `warm-requests`: a worker cannot answer 32 mixed requests, a prompt longer than the prefill
  budget, prompts with a shared prefix, or requests that are preempted.
- `cold-tap`, `warm-tap`: an activation differs from a plain pass of transformers, or is much closer to that
  of another layer or token.
- `cold-logprobs`, `warm-logprobs`: the log-probabilities differ from that pass, under the job's sampling
  settings.
- `episodes`: an episode's first turn ends in an error. `doomcut check` tests an environment further.
- `kill`: after SIGKILL, a worker leaves a process or GPU memory behind for 30 seconds, or does not run
  episodes again. It needs `runtime=ray`.
- `sleep`: sleep does not free a GPU, a trainer cannot take 90% of what it freed, or the log-probabilities are
  wrong after waking.
- `update`: changed weights do not reach every worker, or the original ones do not come back. It uses
  `engine.weight_transfer` if that is set.
- `speed`: the tap costs over 25% of the throughput on a GPU; over 3% gives a warning. On a CPU, or with the
  observer, the limit is 75%.
- `adapter`: a random LoRA adapter does not reach every worker, or an adapter of zeros does not undo it.

The cold start has empty compile caches in a temporary folder, and the warm start reuses them; your own caches
are not touched. A full run starts vLLM five times, and skips `model.warm_start`. If a check crashes or hangs,
doctor reports the cause and goes on in a new process. It skips checks that need a missing GPU, or depend on
one that failed.
"""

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
        if cause := next((causes[each] for each in (*check.after, check.needs) if each in causes), None):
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
    """In this process. A failure may leave the workers in any state, so the next check gets new ones."""
    job.failed, check = set(failed), CHECKS[name]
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
