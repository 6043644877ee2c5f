"""Which device a worker runs on. A job that was meant for a GPU never falls back to the CPU."""

import os

import torch


def find_device(device: str, given_gpu: bool = False) -> str:
    """`auto` also means CUDA if the worker was `given_gpu`, or if the driver shows one that torch may use."""
    if device == "auto":
        # torch counts GPUs through NVML, which answers even where the driver is too old for its CUDA.
        if given_gpu or torch.cuda.is_available() or torch.cuda.device_count():
            device = "cuda"
        else:
            device = "mps" if torch.backends.mps.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError(
            f"the job is to run on a GPU, but {_why_no_cuda()}. To run on the CPU, set engine.device=cpu, "
            "and neither workers.gpus nor workers.devices"
        )
    if device == "mps" and not torch.backends.mps.is_available():
        raise ValueError("engine.device is mps, which this build of torch cannot find")
    return device


def gpu_identity() -> str | None:
    """Return the UUID of the current GPU. Its number would depend on CUDA_VISIBLE_DEVICES."""
    return str(torch.cuda.get_device_properties().uuid) if torch.cuda.is_available() else None


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU; unset it, or give the worker a GPU"
    cause = "it finds no GPU"
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).partition(". ")[0].strip()
    cuda = torch.version.cuda
    return (
        f"torch {torch.__version__} cannot start CUDA {cuda} ({cause}); install an NVIDIA driver for which "
        f"nvidia-smi shows CUDA {cuda} or later, or builds of torch and vLLM for the CUDA that it shows now"
    )
