"""A vLLM platform for tests. The official wheel has no CPU kernels, so plain torch stands in for attention,
rotary embedding and sampling. The engine, the scheduler, the prefix cache and the GPU model runner stay real.
"""

import os


def register():
    return "doomcut_vllm_cpu.platform.Platform" if os.environ.get("DOOMCUT_VLLM_CPU") else None
