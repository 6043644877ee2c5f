"""Our own environments under the real verl. Its server needs a GPU, so a tiny model plays that part."""

import asyncio
import os
import shutil
import subprocess
import sys
import uuid
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

pytestmark = pytest.mark.verl
pytest.importorskip("verl", reason="run by `make test-verl`")

import ray
import transfer_queue as tq
from tensordict import TensorDict
from torch.utils.data import DataLoader
from verl.experimental.agent_loop.agent_loop import DictConfigWrap
from verl.trainer.ppo.v1 import AgentLoopManagerTQ, get_trainer_cls
from verl.utils import tensordict_utils
from verl.utils.config import validate_config
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.router import get_router_handle

from doomcut.rollout import StopReason
from doomcut.rollout.engines import Request
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.scale import Scale
from doomcut.rollout.trainers import config_gate, grpo_advantages, make_batch
from doomcut.rollout.trainers.verl import env_rollouts
from doomcut.rollout.trainers.verl.env_loop import EnvLoop, output_of
from doomcut.rollout.trainers.verl.losses import EPISODE_TOKENS, WEIGHTS
from doomcut.rollout.trainers.verl.records import RECORD, Record
from doomcut.rollout.trainers.verl.server import ServerEngine, keeps_prefix_cache
from doomcut.rollout.trainers.verl.settings import RESOLVED, secrets_masked
from support import REPOSITORY, toy, verl_cpu, verl_desk
from support.commands import DOOMCUT, doomcut
from support.envs import cue_config, cue_wins, gym_config
from support.models import tiny_llama, tiny_tokenizer
from support.tracking import wandb_points, wandb_runs
from support.verl_server import Server

GATE = "trainer.v1.doomcut"


@pytest.fixture(scope="module")
def job(tiny_model, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("verl"), cue_config(tiny_model, "ray")
    config["limits"]["context_tokens"] = 1024
    (folder / "job.yaml").write_text(yaml.dump(config))
    doomcut("prepare", "tasks", folder / "job.yaml", "--out", folder / "tasks.parquet")
    return folder


def verl_config(job, model, *overrides):
    settings = [
        f"+doomcut={job}/job.yaml",
        f"actor_rollout_ref.model.path={model}",
        "actor_rollout_ref.rollout.name=vllm",
        "actor_rollout_ref.rollout.n=2",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
        "data.train_batch_size=48",
        f"+data.cache_dir={job}",
        f"trainer.default_local_dir={job}",
    ]
    return verl_cpu.verl_config(*verl_cpu.SMALL, *settings, *overrides)


@pytest.fixture(scope="module")
def queue():
    with verl_cpu.cluster():
        yield


@pytest.fixture(autouse=True)
def refits_end_before_the_next_step(monkeypatch):
    monkeypatch.setattr(config_gate, "refit_in_background", inline)


def trainer_for(config):
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)
    trainer.global_steps = 1
    trainer.timing_raw = {}
    return trainer


def episodes_in(batch):
    return [Record.decode(extra[RECORD]).episode for extra in get(batch, "extra_fields")["extra_fields"]]


def get(batch, *fields):
    return tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=list(fields))


def jagged(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def forward(model, head, data):
    """As verl's engine gives them: at each position, the next token's log-probability, and the value."""
    rows = data["input_ids"].unbind()
    logprobs = [toy.logprobs(model, ids[None])[0].roll(-1) for ids in rows]
    return logprobs, [head * ids.cumsum(0).sin() for ids in rows]


def prepare(trainer, batch, model):
    """The steps between sampling and the advantage."""
    data = get(batch, "input_ids", "responses")
    with torch.no_grad():
        columns = dict(zip(("old_log_probs", "values"), forward(model, 1.0, data), strict=True))
    lengths = [len(row) for row in data["responses"].unbind()]
    fields = {
        name: jagged(row[-length - 1 : -1] for row, length in zip(rows, lengths, strict=True))
        for name, rows in columns.items()
    }
    tq.kv_batch_put(keys=batch.keys, partition_id="train", fields=TensorDict(fields, batch_size=len(lengths)))
    batch = trainer._compute_advantage(batch, {})
    return batch, {f"doomcut/{key}": value for key, value in trainer._gate_metrics.items()}


def losses(trainer, model, head, keys):
    fields = [
        "prompts",
        "responses",
        "input_ids",
        "response_mask",
        "old_log_probs",
        "values",
        "advantages",
        "returns",
        WEIGHTS,
    ]
    data = get(SimpleNamespace(keys=keys, partition_id="train"), *fields)
    tokens = int(data["response_mask"].values().sum())
    tensordict_utils.assign_non_tensor(data, dp_size=1, batch_num_tokens=tokens, global_batch_size=len(keys))
    tensordict_utils.assign_non_tensor_data(data, EPISODE_TOKENS, trainer._episode_tokens)
    logprobs, values = map(torch.cat, forward(model, head, data))
    outputs = {"log_probs": logprobs}
    if trainer.config.actor_rollout_ref.actor.entropy_coeff:
        outputs["entropy"] = logprobs**2  # any function of the policy serves
    data["ref_log_prob"] = data["old_log_probs"] * 0 - 1
    policy_loss, _ = losses_sent_by(trainer)[0](outputs, data)
    if not trainer.use_critic:
        return policy_loss, 0 * head
    critic_loss, _ = losses_sent_by(trainer)[1]({"values": values}, data)
    return policy_loss, critic_loss


def losses_sent_by(trainer):
    """Return the functions that the trainer sends to the actor's workers and to the critic's."""
    sent = []
    trainer.actor_rollout_wg = SimpleNamespace(set_loss_fn=sent.append)
    trainer.critic_wg = trainer.actor_rollout_wg
    trainer.checkpoint_manager = SimpleNamespace(update_weights=lambda _: None)
    trainer.on_init_end()
    return sent


def expected_gradients(trainer, aborts=True):
    """Return those of the policy and of the critic, over every group of two that the toy problem has."""
    model = toy.toy_model()
    # These stand for what earlier steps would have shown.
    trainer.gate.scale = lambda: Scale(0.5, 0.7, tokens=3, episodes=1, varied_share=1, trained_share=1)
    trainer._advantages._moments = np.array([0.3, 0.5**2])
    # The step's values came from a head of 1. As in any mini-batch but the first, it has moved since.
    head = torch.tensor(1.3, requires_grad=True)
    groups = []
    rows = []
    for chance, episodes in toy.pairs(model, aborts):
        uid = uuid.uuid4().hex
        groups.append((chance, [f"{uid}_{sample}_0" for sample in range(2)]))
        for episode in episodes:
            row = output_of(episode, filler=0).as_dict()
            rows.append(row | {"uid": uid, "input_ids": torch.tensor(episode.token_ids)})

    # The prompts go to no loop, and the toy's episodes come back in their place.
    uids = [row["uid"] for row in rows[::2]]
    trainer.agent_loop_manager = SimpleNamespace(generate_sequences=lambda _: None)
    prompts = tensordict_utils.get_tensordict({"uid": uids, "task": ["task 0"] * len(uids)})
    trainer._submit_batch_to_rollout(prompts)
    keys = [key for _, pair in groups for key in pair]
    batch = tq.kv_batch_put(
        keys=keys,
        partition_id="train",
        fields=tensordict_utils.list_of_dict_to_tensordict(rows),
        tags=[{"status": "success"} for _ in keys],
    )
    prepare(trainer, batch, model)

    policy = 0
    critic = 0
    for chance, pair in groups:
        policy_loss, critic_loss = losses(trainer, model, head, pair)
        policy += chance * policy_loss
        critic += chance * critic_loss
    tq.kv_clear(keys=keys + uids, partition_id="train")
    return -0.5 * 3 * toy.gradient(model, policy), float(torch.autograd.grad(critic, head)[0])


@pytest.mark.parametrize("algorithm", ["grpo", "gae"])
def test_verls_loss_has_the_true_gradient_on_average(queue, job, tiny_model, algorithm):
    trainer = trainer_for(verl_config(job, tiny_model, f"algorithm.adv_estimator={algorithm}"))
    policy, critic = expected_gradients(trainer)
    assert toy.error(policy, toy.true_gradient(toy.toy_model())) < 1e-3
    if algorithm == "gae":
        assert critic == pytest.approx(expected_gradients(trainer, aborts=False)[1], rel=1e-3)


@pytest.mark.parametrize("term", ["use_kl_loss=true", "entropy_coeff=1"])
def test_the_kl_and_entropy_terms_are_on_average_those_without_aborts(queue, job, tiny_model, term):
    settings = [f"actor_rollout_ref.actor.{each}" for each in (term, "kl_loss_coef=4")]
    trainer = trainer_for(verl_config(job, tiny_model, "algorithm.adv_estimator=grpo", *settings))
    gated, whole = (expected_gradients(trainer, aborts)[0] for aborts in (True, False))
    assert toy.error(gated, whole) < 1e-3
    assert toy.error(whole, toy.true_gradient(toy.toy_model())) > 0.1


def started(job, tiny_model, *overrides):
    config = verl_config(job, tiny_model, *overrides)
    trainer = trainer_for(config)
    server = ray.remote(Server).options(num_cpus=0).remote(tiny_model)
    client = LLMServerClient(config, get_router_handle({"server": server}))
    trainer.agent_loop_manager = AgentLoopManagerTQ.create(config=config, llm_client=client)
    dataset = RLHFDataset([str(job / "tasks.parquet")], tiny_tokenizer(), config.data)
    trainer.train_dataloader = DataLoader(dataset, config.data.train_batch_size, collate_fn=collate_fn)
    trainer.train_dataloader_it = None
    return trainer


def step(trainer):
    trainer._submit_batch_to_rollout(trainer._next_train_batch())
    size = trainer.config.data.train_batch_size
    batch, _ = trainer.replay_buffer.sample(
        global_steps=trainer.global_steps, partition_id="train", batch_size=size
    )
    trainer.timing_raw["gen"] = 1e-3
    batch, metrics = prepare(trainer, batch, tiny_llama())
    trainer.global_steps += 1
    return batch, metrics, episodes_in(batch)


def test_grpo_with_an_observer_aborts_and_validation_does_not(queue, job, tiny_model, monkeypatch, caplog):
    settings = yaml.safe_load((job / "job.yaml").read_text()) | {"engine": {"activations": "observer"}}
    (job / "observed.yaml").write_text(yaml.dump(settings))
    trainer = started(job, tiny_model, "algorithm.adv_estimator=grpo", f"++doomcut={job}/observed.yaml")
    for _ in range(6):
        scale = trainer.gate.scale()
        batch, metrics, episodes = step(trainer)
        data, ours = (
            get(batch, "response_mask", "advantages", "old_log_probs", "rollout_log_probs"),
            make_batch(episodes),
        )
        mask = data["response_mask"].values().bool()
        if scale:
            found = data["advantages"].values()[mask].numpy() * scale.group_std * scale.episodes
            assert found == pytest.approx(grpo_advantages(ours)[ours.loss_mask], abs=1e-5)
        assert torch.allclose(
            data["old_log_probs"].values()[mask], data["rollout_log_probs"].values()[mask], atol=1e-4
        )
        assert np.unique(ours.groups, return_counts=True)[1].tolist() == [2] * 48
        model = tiny_llama()
        assert toy.gradient(model, losses(trainer, model, 1.0, batch.keys)[0]).norm() > 0
        extras = list(get(batch, "extra_fields")["extra_fields"])
        tq.kv_clear(keys=batch.keys, partition_id="train")
    aborted = [episode for episode in episodes if episode.stop_reason == StopReason.ABORTED]
    for extra, episode in zip(extras, episodes, strict=True):
        assert ("acc" in extra["reward_extra_info"]) == (episode.stop_reason != StopReason.ABORTED)
    assert sum(not cue_wins(episode) for episode in aborted) > len(aborted) / 2 > 2
    assert metrics["doomcut/total/recall_bound"] >= 0.7
    assert metrics["doomcut/observer/tokens"] > 0

    rows = trainer._next_train_batch()
    tensordict_utils.assign_non_tensor_data(rows, "validate", True)
    tags = [
        {"is_prompt": True, "status": "pending", "global_steps": trainer.global_steps}
        for _ in range(len(rows))
    ]
    tq.kv_batch_put(keys=list(rows["uid"]), partition_id="val", tags=tags)
    trainer.agent_loop_manager.generate_sequences(rows)
    batch, _ = trainer.replay_buffer.sample(
        global_steps=trainer.global_steps, partition_id="val", batch_size=len(rows)
    )
    for extra, episode in zip(get(batch, "extra_fields")["extra_fields"], episodes_in(batch), strict=True):
        assert (episode.scores, extra["reward_extra_info"]["acc"]) == ([], cue_wins(episode))

    # The steps were given almost no time, so the observer costs more than they saved.
    monkeypatch.setattr(env_rollouts, "OBSERVER_TRIAL", 0)
    for _ in range(2):
        batch, metrics, _ = step(trainer)
        tq.kv_clear(keys=batch.keys, partition_id="train")
    assert "goes on without a probe" in caplog.text
    assert metrics["doomcut/observer/tokens"] == 0


def test_ppo_without_activations_and_with_a_checkpoint(queue, job, tiny_model):
    trainer = started(job, tiny_model)
    for _ in range(4):
        batch, metrics, episodes = step(trainer)
        head = torch.tensor(1.0, requires_grad=True)
        assert torch.autograd.grad(losses(trainer, tiny_llama(), head, batch.keys)[1], head)[0] != 0
        tq.kv_clear(keys=batch.keys, partition_id="train")
    assert trainer.gate.layer is None
    assert metrics["doomcut/gate/decisions"] > metrics["doomcut/gate/unanswered"] == 0
    assert all(episode.activations is None for episode in episodes)

    resumed = trainer_for(verl_config(job, tiny_model))
    without_weights(trainer)._save_checkpoint()
    without_weights(resumed)._load_checkpoint()
    assert resumed.gate.policy().forecaster.model_dump() == trainer.gate.policy().forecaster.model_dump()
    assert resumed.gate.next_visit == 4 * 48


def without_weights(trainer):
    """Of a checkpoint, only the weights need verl's GPU workers."""
    workers = SimpleNamespace(save_checkpoint=lambda *_, **__: None, load_checkpoint=lambda **_: None)
    trainer.actor_rollout_wg = workers
    trainer.critic_wg = workers
    trainer.train_dataloader = SimpleNamespace(state_dict=dict, load_state_dict=lambda _: None)
    trainer.steps_per_epoch = 1000
    return trainer


@pytest.mark.parametrize("loop", [[], ["~doomcut"]], ids=["environment", "tools"])
def test_either_loop_takes_the_gates_settings_and_resumes_a_release(queue, job, tiny_model, tmp_path, loop):
    saved = REPOSITORY / "tests/stored/ac65938/gates/online_behaviour"
    shutil.copytree(saved, tmp_path / "global_step_5/doomcut")
    settings = {
        "recall": 0.75,
        "guarantee": "expected",
        "audit_probability": 0.4,
        "mode": "shadow",
        "seed": 3,
    }
    config = verl_config(
        job,
        tiny_model,
        *loop,
        *(f"+{GATE}.{key}={value}" for key, value in settings.items()),
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={tmp_path}/global_step_5",
    )
    trainer = without_weights(trainer_for(config))
    trainer._load_checkpoint()
    assert trainer.gate.settings.model_dump(include=set(settings)) == settings
    assert trainer.gate.settings.skip_below == 0
    assert (trainer.gate.metrics()["episodes/total"], trainer.gate.next_visit) == (240, 240)
    assert trainer.gate.open_batch(8).scored


def test_an_environment_starts_from_a_saved_gate_if_it_can_feed_its_scorer(queue, job, tiny_model):
    gates = REPOSITORY / "tests/stored/ac65938/gates"
    expected = f"+{GATE}.guarantee=expected"
    config = verl_config(
        job, tiny_model, expected, f"+{GATE}.recall=0.75", f"+{GATE}.path={gates}/online_behaviour"
    )
    assert trainer_for(config).gate.metrics()["episodes/total"] == 240
    with pytest.raises(ValueError, match="reads layer 2"):
        trainer_for(verl_config(job, tiny_model, expected, f"+{GATE}.path={gates}/training"))


def test_options_that_bias_or_go_unused_are_set_or_named(queue, job, tiny_model, caplog):
    config = verl_config(
        job,
        tiny_model,
        "actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean",
        "algorithm.filter_groups.enable=true",
        "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=3",
        "reward.reward_manager.name=dapo",
        "actor_rollout_ref.rollout.max_num_seqs=8",
        f"+{GATE}.success_at=0.5",
    )
    trainer = trainer_for(config)
    assert trainer.gate.settings.success_at == trainer.rollouts.config.env.success_reward == 0.5
    assert not config.algorithm.filter_groups.enable
    assert config.critic.loss_agg_mode == "token-mean"
    for name in ("filter_groups", "loss_agg_mode"):
        assert name in caplog.text
    for name in ("max_assistant_turns=3 has no effect", "name=dapo has no effect", "max_num_seqs=8"):
        assert name in caplog.text
    with pytest.raises(ValueError, match="to gate a loop of your own, remove"):
        trainer._submit_batch_to_rollout(tensordict_utils.get_tensordict({"question": ["Why?"]}))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("+doomcut.model.revision=v2", "model.revision"),
        (f"+{GATE}.success=acc", "but the job has none"),
        ("+doomcut.model.tokenizer=other", "model.tokenizer"),
        ("+doomcut.gate.every_tokens=64", "gate.every_tokens"),
        ("+doomcut.training.estimator=drop", "`estimator` has been removed"),
        ("data.max_response_length=8", "context_tokens is over the 520"),
        ("algorithm.adv_estimator=remax", "gae, grpo or rloo"),
    ],
)
def test_a_setting_that_verl_cannot_follow_is_refused(queue, setting, message):
    ours = [
        "trainer.v1.trainer_mode=doomcut",
        "+doomcut.env.type=textcraft",
        "+doomcut.limits.context_tokens=1024",
    ]
    with pytest.raises(ValueError, match=message):
        trainer_for(verl_cpu.verl_config(*ours, setting))


def desk_job(job, model, tasks, *overrides, **sections):
    """One step of `support.verl_desk`, whose tasks each say what becomes of them."""
    config = gym_config(model, "", ["wins", "loses", "raises", "slow"], runtime="ray", **sections)
    config["env"]["id"], config["limits"]["context_tokens"] = "support.verl_desk:Desk-v0", 1024
    config["env"]["kwargs"] = {"api_key": verl_desk.KEY}
    # OmegaConf would take the template's comment for an interpolation.
    config["model"]["chat_template"] = "{# ${price} #}{{ motto }}" + tiny_tokenizer().chat_template
    (job / "desk.yaml").write_text(yaml.dump(config))
    row = pd.read_parquet(job / "tasks.parquet").iloc[0].to_dict()
    pd.DataFrame(row | each for each in tasks).to_parquet(data := job / f"{uuid.uuid4().hex}.parquet")
    return verl_config(
        *(job, model, *verl_cpu.ON_A_CPU, f"++doomcut={job}/desk.yaml", "algorithm.adv_estimator=grpo"),
        *(f"data.train_files={data}", f"data.val_files={data}", f"data.train_batch_size={len(tasks)}"),
        *("actor_rollout_ref.actor.ppo_mini_batch_size=4", "trainer.n_gpus_per_node=1"),
        *("trainer.total_training_steps=1", "trainer.resume_mode=disable", "trainer.logger=[wandb]"),
        *("+data.apply_chat_template_kwargs.motto=Onward", *overrides),
    )


def test_fit_with_a_reward_function_errors_and_router_replay(queue, job, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    settings = [
        f"reward.custom_reward_function.path={REPOSITORY}/tests/support/verl_desk.py",
        "actor_rollout_ref.rollout.enable_rollout_routing_replay=true",
        f"+{GATE}.success=won",
        f"+{GATE}.log_all=true",
        "data.val_batch_size=1",  # so that a whole batch fails
    ]
    tasks = [{"task": task} for task in ("wins", "loses", "loses", "raises", "loses")]
    with verl_cpu.machine(Server, tiny_model, True) as machine:
        trainer = machine.trainer(desk_job(job, tiny_model, tasks, *settings))
        fields = "task", "input_ids", "raw_prompt", "rm_scores", "advantages", "routed_experts"
        steps = verl_cpu.watch(trainer, *fields)
        machine.fit(trainer)
        for row in steps[0]:
            assert row["routed_experts"].shape == (len(row["input_ids"]), 3, 2)
            if row["task"] == "raises":
                assert not row["advantages"].any()
                continue
            assert row["routed_experts"][:-1, 0, 0].tolist() == row["input_ids"][:-1].tolist()
            assert trainer.tokenizer.decode(row["input_ids"]).startswith("Onward")
            assert row["raw_prompt"][-1]["content"] == f"Your task: {row['task']}"  # as a reward model reads
            # The reward function wants the opposite of the environment.
            assert row["rm_scores"].sum() == (row["task"] == "loses")
        [run] = wandb_runs(tmp_path)
        assert "api_key" in str(run.config)
        assert verl_desk.KEY not in str(run.config)
        validation, point = wandb_points(tmp_path)
        assert (point["doomcut/episodes/succeeded"], point["doomcut/stop/error"]) == (2, 2)
        assert point["critic/score/mean"] == validation["val-core/gym/acc/mean@1"] == 0.75
        assert validation["doomcut/validation/errors"] == 1

        for validates, what in [(True, "validation episode"), (False, "episode of the step")]:
            config = desk_job(
                job, tiny_model, tasks[3:4] * 2, *settings, f"trainer.val_before_train={validates}"
            )
            with pytest.raises(RuntimeError, match=f"every {what} failed; the last: .*the desk is closed"):
                machine.fit(machine.trainer(config))

        config = desk_job(job, tiny_model, tasks[:2], *settings, f"++{GATE}.success=right")
        config.trainer.val_before_train = False
        with pytest.raises(ValueError, match="names 'right', but the rewards are 'acc', 'score', 'won'"):
            machine.fit(machine.trainer(config))

        mixed = [{"task": "wins", "agent_name": name} for name in ("doomcut", "tool_agent")]
        with pytest.raises(ValueError, match="agent_name names the loop tool_agent"):
            machine.trainer(desk_job(job, tiny_model, mixed, *settings))


@pytest.mark.parametrize(
    ("settings", "reported", "prefilled"),
    [
        (["name=sglang"], None, [3, 3]),
        (["name=sglang", "engine_kwargs.sglang.disable_radix_cache=true"], None, [3, 7]),
        (["name=trtllm", "enable_prefix_caching=false"], None, [3, 7]),
        (["name=vllm"], 0, [3, 7]),
    ],
)
def test_a_server_without_counts_of_cached_tokens_or_that_gives_up(settings, reported, prefilled):
    config = verl_cpu.verl_config(*(f"++actor_rollout_ref.rollout.{each}" for each in settings))
    reasons = iter(["stop", "stop", "abort", "aborted"])

    async def generate(**_):
        extra = {} if reported is None else {"num_cached_tokens": reported}
        return TokenOutput(
            token_ids=[4, 5], log_probs=[-1, -1], stop_reason=next(reasons), extra_fields=extra
        )

    caches = keeps_prefix_cache(config.actor_rollout_ref.rollout)
    engine = ServerEngine(SimpleNamespace(generate=generate), {}, None, caches=caches)

    def reply(prompt):
        return asyncio.run(engine.generate(Request("episode", prompt, 8, frozenset([5]), 0)))

    assert [reply(prompt).prefilled_tokens for prompt in ([1, 2, 3], [1, 2, 3, 4, 5, 6, 7])] == prefilled
    for _ in range(2):
        with pytest.raises(RuntimeError, match="gave up"):
            reply([1, 2, 3])


def test_a_config_given_inline_is_masked_for_verls_loggers_alone():
    config = verl_cpu.verl_config("+doomcut.env.kwargs.api_key=opens-the-desk", f"+{RESOLVED}='{{}}'")
    with secrets_masked(config):
        assert config.doomcut.env.kwargs.api_key == "<hidden>"
    assert config.doomcut.env.kwargs.api_key == "opens-the-desk"


def test_slots_limit_the_open_environments_and_waiting_is_not_timed(queue, job, tiny_model):
    workers = {"slots": 2, "episode_timeout": 4, "retries": 0}
    config = desk_job(job, tiny_model, [{"task": "slow"}], workers=workers)
    trainer_for(config)

    async def run():
        given = DictConfigWrap(config), Server(tiny_model), tiny_tokenizer(), None, None
        loop = EnvLoop(*given, DictConfigWrap(config.data))
        return await asyncio.gather(*(loop.run({}, task="slow", index=index) for index in range(30)))

    episodes = [Record.decode(output.extra_fields[RECORD]).episode for output in asyncio.run(run())]
    assert sum(episode.seconds for episode in episodes) / 2 > 4  # the last waited for over its timeout
    assert max(int(episode.steps[-1].observation) for episode in episodes) == 2


@pytest.mark.parametrize("algorithm", ["grpo", "gae"])
def test_verl_accepts_the_recipe(queue, job, tiny_model, algorithm):
    """The script runs up to its launch of verl, whose arguments are then checked here."""
    (job / "python").write_text('#!/bin/sh\nshift 2\nprintf "%s\\n" "$@" > arguments')
    (job / "python").chmod(0o755)
    models = [f"{role}.model.path={tiny_model}" for role in ("actor_rollout_ref", "critic")]
    env = os.environ | {"PATH": os.pathsep.join([str(job), str(DOOMCUT.parent), os.environ["PATH"]])}
    subprocess.run([REPOSITORY / "examples" / "verl.sh", algorithm, *models], cwd=job, env=env, check=True)
    config = verl_cpu.verl_config(*(job / "arguments").read_text().splitlines())
    validate_config(config, use_reference_policy=False, use_critic=algorithm == "gae")
    assert trainer_for(config).rollouts.config.env.type == "textcraft"
    assert (job / config.data.val_files).exists()


def test_importing_verl_registers_the_plugin():
    """Also when one of our own modules is what first imports verl."""
    check = (
        "import doomcut.rollout.trainers.verl.tool_loop; from verl.trainer.ppo.v1 import get_trainer_cls;"
        "get_trainer_cls('doomcut');"
        "from verl.experimental.agent_loop.agent_loop import _agent_loop_registry as loops; loops['doomcut']"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
