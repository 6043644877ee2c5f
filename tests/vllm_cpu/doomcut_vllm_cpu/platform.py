import os

from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel's are for CUDA."""

    @classmethod
    def register_triton_kernel_overrides(cls):
        """Their small tiles suit a compiled Triton, and these tests use its interpreter."""

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "doomcut_vllm_cpu.worker.Backend"

    @classmethod
    def check_and_update_config(cls, config):
        """Keep async scheduling and the executor as a GPU would have them.

        With DOOMCUT_VLLM_CPU=piecewise, also keep vLLM's own compiler, which splits the graph and caches it.
        """
        mode = config.compilation_config.mode
        scheduler, parallel = config.scheduler_config, config.parallel_config
        kept = scheduler.async_scheduling, parallel.distributed_executor_backend
        parallel.worker_cls = "doomcut_vllm_cpu.worker.Worker"
        super().check_and_update_config(config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = kept
        if os.environ["DOOMCUT_VLLM_CPU"] == "piecewise":
            config.compilation_config.mode, config.compilation_config.compile_sizes = mode, []
