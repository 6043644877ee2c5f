"""verl's real `init()` and `fit()` on a CPU.

Its FSDP workers run in this process, on a platform that we register. The stand-ins are for its inference
server, for sending weights to that, and for placing the workers on GPUs.
"""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import ray
import torch
import transfer_queue as tq
import wandb
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from transformers import AutoModelForTokenClassification
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls, trainer_base, trainer_separate_async
from verl.workers.engine.fsdp import transformer_impl, utils
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.router import get_router_handle

from doomcut.rollout.runtime.cluster import connected
from doomcut.rollout.trainers.verl.rows import queued_prompts

SMALL = [
    "actor_rollout_ref.rollout.agent.num_workers=1",
    "reward.num_workers=1",
    "data.dataloader_num_workers=0",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
]
ON_A_CPU = [
    *SMALL,
    "actor_rollout_ref.actor.strategy=fsdp2",
    "critic.strategy=fsdp2",
    "actor_rollout_ref.actor.use_dynamic_bsz=true",
    *(
        setting
        for model, engine in [
            ("actor_rollout_ref", "actor_rollout_ref.actor.fsdp_config"),
            ("critic", "critic.fsdp"),
        ]
        for setting in [
            f"{model}.model.use_remove_padding=false",
            f"{model}.model.enable_gradient_checkpointing=false",
            f"+{model}.model.override_config.attn_implementation=sdpa",
            f"{engine}.use_torch_compile=false",
            f"+{engine}.mixed_precision.param_dtype=fp32",
        ]
    ),
]


def verl_config(*settings):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", list(settings))


@contextmanager
def cluster():
    with connected(None, cpus=16):  # verl's actors each ask for one
        tq.init(verl_config(*SMALL).transfer_queue)
        yield
        tq.close()


class Device:
    """`torch.cpu`, with the memory counters that verl logs."""

    def __getattr__(self, name):
        return getattr(torch.cpu, name, lambda *_, **__: 0)

    def mem_get_info(self, *_):
        return 0, 0

    def get_device_name(self, *_):
        return "CPU"


class Platform(PlatformCUDA):
    device_name, device_module = "cpu", property(lambda _: Device())

    def is_available(self):
        return False

    def current_device(self):
        return "cpu"

    def empty_cache(self):
        pass


class LocalGroup:
    """A worker group of one. verl waits on the critic's calls, which here have already ended."""

    def __init__(self, role, kind):
        self.role, self._dispatch_info = role, {"actor": [0]}
        arguments = kind.kwargs | ({} if role == "critic" else {"role": "actor"})
        self.worker = kind.cls.__ray_actor_class__(**arguments)

    def __getattr__(self, name):
        def call(*arguments, **named):
            result = getattr(self.worker, name)(*arguments, **named)
            return SimpleNamespace(futures=[], get=lambda: result) if self.role == "critic" else result

        return call


def value_model(local_path, torch_dtype, model_config, trust_remote_code):
    """verl's own loader insists on flash attention."""
    torch.manual_seed(0)
    return AutoModelForTokenClassification.from_pretrained(local_path, dtype=torch_dtype, config=model_config)


class Machine:
    """Runs jobs on one server. verl's loop and reward workers start slowly, so like jobs share theirs."""

    def __init__(self, patch, server):
        self.server, self._workers = server, {}
        self._router, self._rewards = get_router_handle({"server": server}), trainer_base.RewardLoopManager
        names = ("sleep_replicas", "abort_replicas", "resume_generation_replicas")
        weights = SimpleNamespace(update_weights=self._update, **dict.fromkeys(names, lambda **_: None))
        stand_ins = {
            "create_colocated_worker_cls": lambda class_dict: class_dict,
            "RayWorkerGroup": lambda ray_cls_with_init, **_: SimpleNamespace(
                spawn=lambda **_: {role: LocalGroup(role, kind) for role, kind in ray_cls_with_init.items()}
            ),
            "LLMServerManager": SimpleNamespace(create=self._servers),
            "CheckpointEngineManager": lambda **_: weights,
            "RewardLoopManager": lambda config, **named: self._shared(
                ["reward"], config, lambda: self._rewards(config, **named)
            ),
        }
        for name, stand_in in stand_ins.items():
            patch.setattr(trainer_base, name, stand_in)
        for name in ("LLMServerManager", "CheckpointEngineManager"):
            patch.setattr(trainer_separate_async, name, stand_ins[name])

    def _update(self, step, **changes):
        if hasattr(self.server, "update"):
            ray.get(self.server.update.remote(step, **changes))

    def trainer(self, config):
        """As verl's task runner makes it."""
        kind = get_trainer_cls(config.trainer.v1.trainer_mode)
        OmegaConf.resolve(config)
        trainer = kind(config=config)
        trainer.replay_buffer.poll_interval = 0.2
        trainer.init()
        return trainer

    def fit(self, trainer):
        def loops():
            return AgentLoopManagerTQ.create(
                config=trainer.config,
                llm_client=trainer.get_llm_client(),
                reward_loop_worker_handles=trainer.get_reward_handles(),
            )

        keys = ["actor_rollout_ref.rollout", "data.apply_chat_template_kwargs", "reward", "doomcut_resolved"]
        try:
            trainer.fit(self._shared(keys, trainer.config, loops, trainer.trainer_mode == "sync"))
        finally:
            # An asynchronous job leaves episodes running, which would turn up in the next.
            self._update(0, holds=0)
            while {"pending", "running"} & set(queued_prompts().values()):
                time.sleep(0.2)
            trainer.logger.finish()
            wandb.teardown()  # or it keeps its first folder
            for partition, keys in tq.kv_list().items():
                if keys:
                    tq.kv_clear(keys=list(keys), partition_id=partition)

    def _shared(self, keys, config, make, kind=None):
        name = repr([kind, *(OmegaConf.select(config, key) for key in keys)])
        if name not in self._workers:
            self._workers[name] = make()
        return self._workers[name]

    def _servers(self, config, **_):
        return SimpleNamespace(
            get_replicas=list,
            get_client=lambda client_cls=LLMServerClient: client_cls(config, self._router),
            rollout_replicas=[],
            server_addresses=[],
            server_handles=[],
            global_load_balancer=self._router,
        )


@contextmanager
def machine(server, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        ranks = {"WORLD_SIZE": "1", "RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        for name, value in (ranks | {"GLOO_SOCKET_IFNAME": "lo", "VERL_ENGINE_DEVICE": "cuda"}).items():
            patch.setenv(name, value)
        patch.setattr(platform_manager, "_current_platform", Platform())
        for module in (transformer_impl, utils):  # they may have asked for the device as they were imported
            patch.setattr(module, "device_name", "cpu", raising=False)
        patch.setitem(CheckpointEngineRegistry._registry, "nccl", CheckpointEngineRegistry.get("naive"))
        patch.setattr("verl.utils.model.load_valuehead_model", value_model)
        patch.setattr(trainer_base.ResourcePoolManager, "_check_resource_available", lambda _: None)
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        try:
            yield Machine(patch, ray.remote(server).options(num_cpus=0).remote(*arguments))
        finally:
            torch.distributed.destroy_process_group()


def watch(trainer, *fields):
    """A list that gains, at each step, a dict for each real row with the `fields` that the learner reads."""
    steps, update = [], trainer._update_actor
    trainer.scales = []
    if hasattr(trainer, "gate"):
        write = trainer._advantages.write

        def write_and_note(rows, outcomes, turn_starts, scale):
            trainer.scales.append(scale)
            return write(rows, outcomes, turn_starts, scale)

        trainer._advantages.write = write_and_note

    def seen(batch, metrics):
        keys = [key for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")]
        data = tq.kv_batch_get(keys=keys, partition_id="train", select_fields=list(fields))
        columns = [each.unbind() if isinstance(each := data[name], torch.Tensor) else each for name in fields]
        steps.append(
            [dict(zip(("key", *fields), row, strict=True)) for row in zip(keys, *columns, strict=True)]
        )
        return update(batch, metrics)

    trainer._update_actor = seen
    return steps
