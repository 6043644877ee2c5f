"""Keeps the ranks of a sharded model in step through TRL's tool loop.

A rank leaves TRL's loop when its own episodes have ended, and aborts make that happen at different turns. If
the model is sharded, every turn gathers its weights from all ranks, so the others would wait for ever. A rank
that is done therefore goes on generating, for no episode, until all are done.
"""

from copy import deepcopy
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


def needs_lockstep(trainer: Any) -> bool:
    """Return whether each turn is a collective call, and TRL does not itself keep the ranks in its loop."""
    if trainer.accelerator.num_processes == 1 or not is_sharded(trainer):
        return False
    if not trainer.use_vllm:
        return True
    # A colocated vLLM loses its weights in its sleep, and gathers them again for each turn.
    sleeps = trainer.vllm_mode == "colocate" and trainer.args.vllm_enable_sleep_mode
    return sleeps and trainer.args.vllm_tensor_parallel_size == 1


def is_sharded(trainer: Any) -> bool:
    """Return whether FSDP, ZeRO-3 or transformers' own loading has split the weights among the ranks."""
    if trainer.is_fsdp_enabled:
        return True
    deepspeed = trainer.accelerator.state.deepspeed_plugin
    if deepspeed is not None and deepspeed.zero_stage == 3:
        return True
    return uses_dtensors(trainer.model)


def uses_dtensors(model: torch.nn.Module) -> bool:
    """Return whether torch's own sharding holds the weights, as it does for FSDP2, whoever applied it."""
    # After a forward pass, FSDP2 may show its weights whole.
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return True
    return any(isinstance(weight, DTensor) for weight in model.parameters())


def generate_nothing(trainer: Any) -> None:
    """Make the collective calls of one turn, as cheaply as the generator allows."""
    if trainer.use_vllm:
        trainer._generate_single_turn([], None, {}, num_generations=1)
        return

    # transformers needs a prompt. Once its reply has ended, it repeats the forward pass until the other
    # ranks' have too. A static cache must have room for those passes, so a time limit ends the reply.
    usual = trainer.generation_config
    brief = deepcopy(usual)
    brief.max_time = 0.0
    if trainer.use_transformers_continuous_batching:  # which knows no time limit
        brief.max_new_tokens = 1
    trainer.generation_config = brief
    try:
        trainer._generate_single_turn([trainer.eos_token_ids[:1]], None, {}, num_generations=1)
    finally:
        trainer.generation_config = usual
