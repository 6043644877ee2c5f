"""TRL's real GRPOTrainer, on a CPU."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig

from doomcut.rollout import StopReason, load_config
from doomcut.rollout.trainers import grpo_advantages, make_batch
from doomcut.rollout.trainers.trl import GRPOTrainer
from support import REPOSITORY, toy
from support.envs import cue_config
from support.models import SMOLLM, assert_played_by, tiny_tokenizer
from support.tracking import wandb_points


def arguments(folder, **changes):
    settings = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
        "num_generations": 2,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "learning_rate": 1e-2,
        "max_steps": 3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return GRPOConfig(str(folder), **settings | changes)


class Watched(GRPOTrainer):
    """Checks every batch against the model that is being trained."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.seen = []

    def _play(self, rows):
        rows, episodes = super()._play(rows)
        self.seen.append(episodes)
        return rows, episodes

    def _generate_and_score_completions(self, inputs):
        output = super()._generate_and_score_completions(inputs)
        if not self.collector.config.training.max_staleness:
            assert_played_by(self.model, self.seen[-1][:4])
        if len(self.reward_funcs) == 1:
            batch = make_batch(self.seen[-1])
            sampled = (output["completion_mask"] * output["tool_mask"]) > 0
            assert output["completion_ids"][sampled].tolist() == batch.token_ids[batch.loss_mask].tolist()
            assert (
                output["sampling_per_token_logps"][sampled].tolist()
                == batch.logprobs[batch.loss_mask].tolist()
            )
            credited = (output["advantages"] * output["tool_mask"])[sampled].numpy()
            assert credited == pytest.approx(grpo_advantages(batch)[batch.loss_mask], abs=1e-5)
        return output


def expected_gradient(folder, tiny_model, estimator="unbiased", aborts=True, reward_funcs=None, **changes):
    model = toy.toy_model()
    model.config.name_or_path = tiny_model
    trainer = GRPOTrainer(
        model,
        reward_funcs,
        args=arguments(folder, per_device_train_batch_size=2, max_completion_length=1, **changes),
        processing_class=tiny_tokenizer(),
        doomcut=cue_config(tiny_model) | {"training": {"estimator": estimator}},
    )
    if trainer.ref_model:
        trainer.ref_model.lm_head.bias = model.lm_head.bias
        trainer.ref_model.load_state_dict(toy.toy_model(seed=1).state_dict())
    trainer._sync_weights, trainer.current_gradient_accumulation_steps, total = lambda: None, 1, 0
    model.train()
    for chance, episodes in toy.pairs(model, aborts):
        trainer._play = lambda rows, episodes=episodes: (rows, episodes)
        trainer._extra_means = np.full(len(reward_funcs or ()), 0.3)  # as if from an independent batch
        inputs = trainer._prepare_inputs([{"task": "toy"}] * 2)
        total -= chance * toy.gradient(model, trainer.compute_loss(model, inputs))
    return total


@pytest.mark.parametrize("estimator", ["unbiased", "drop", "zero"])
def test_only_the_unbiased_estimator_gives_the_true_gradient_through_its_loss(
    tmp_path, tiny_model, estimator
):
    error = toy.error(expected_gradient(tmp_path, tiny_model, estimator), toy.true_gradient(toy.toy_model()))
    assert error < 1e-3 if estimator == "unbiased" else error > 0.1


def test_reward_functions_see_true_rewards_and_are_weighted_once(tmp_path, tiny_model):
    seen = []

    def doubled(environment_reward, **_):
        seen.extend(environment_reward)
        return [2 * reward for reward in environment_reward]

    def squared(environment_reward, **_):
        return [reward**2 for reward in environment_reward]

    rewards = {key: 3 * reward + reward**2 for key, reward in toy.REWARDS.items()}
    found = expected_gradient(tmp_path, tiny_model, reward_funcs=[doubled, squared])
    assert {reward for reward in seen if not np.isnan(reward)} == set(toy.REWARDS.values())
    assert toy.error(found, toy.true_gradient(toy.toy_model(), rewards)) < 1e-3


def test_the_kl_term_gets_the_audit_weight(tmp_path, tiny_model):
    gated, whole = (
        expected_gradient(tmp_path, tiny_model, aborts=aborts, beta=2.0) for aborts in (True, False)
    )
    assert toy.error(gated, whole) < 1e-3
    assert toy.error(whole, toy.true_gradient(toy.toy_model())) > 0.1


def test_the_learner_leaves_out_tokens_without_an_advantage_and_its_gradient_stays(tmp_path, tiny_model):
    trainer = GRPOTrainer(tiny_model, args=arguments(tmp_path), doomcut=cue_config(tiny_model))
    ids, widths = torch.arange(20, 68).reshape(2, 24), []
    inputs = {"prompt_ids": ids[:, :4], "completion_ids": ids[:, 4:], "advantages": torch.zeros(2, 20)}
    inputs |= {f"{name}_mask": torch.ones(2, width) for name, width in (("prompt", 4), ("completion", 20))}
    inputs["advantages"][0, :3], inputs["advantages"][1, :5], trainer.current_gradient_accumulation_steps = (
        1,
        -2,
        1,
    )
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda _, given, __: widths.append(given[0].size(1))
    )
    ours, theirs = (
        toy.gradient(trainer.model, kind._compute_loss(trainer, trainer.model, inputs))
        for kind in GRPOTrainer.__mro__[:2]
    )
    assert widths == [9, 24]
    assert toy.error(ours, theirs) < 1e-4


def test_training_with_aborts_validation_wandb_and_a_resume(tiny_model, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    wandb.teardown()  # W&B reads its variables once, which may have been in an earlier test
    options = {
        "per_device_train_batch_size": 32,
        "gradient_accumulation_steps": 4,
        "learning_rate": 1e-4,
        "max_steps": 5,
        "save_strategy": "steps",
        "save_steps": 5,
    }
    trainer = Watched(
        tiny_model,
        args=arguments(tmp_path, report_to="wandb", eval_strategy="steps", eval_steps=5, **options),
        eval_dataset=Dataset.from_dict({"task": ["task 1", "task 2"]}),
        doomcut=cue_config(tiny_model),
    )
    trainer.train()
    wandb.finish()
    *batches, validation = trainer.seen
    reasons = [episode.stop_reason for episode in batches[-1]]
    assert StopReason.ABORTED in reasons
    assert [batch[0].policy_version for batch in batches] == list(range(1, 6))
    assert {(episode.spec.phase, len(episode.scores)) for episode in validation} == {("validation", 0)}

    points = [point for point in wandb_points(tmp_path) if "train/doomcut/total/episodes" in point]
    assert [point["train/doomcut/total/episodes"] for point in points] == [128 * n for n in range(1, 6)]
    assert [point["train/global_step"] for point in points] == list(range(1, 6))
    assert points[-1]["train/doomcut/total/saved_tokens_estimated"] > 0
    assert points[-1]["train/doomcut/payoff/net_gain_estimated"] > 0
    assert points[-1]["train/reward"] == pytest.approx(points[-1]["train/doomcut/reward/mean_estimated"])

    resumed = Watched(
        tiny_model, args=arguments(tmp_path, **options | {"max_steps": 6}), doomcut=cue_config(tiny_model)
    )
    resumed.train(resume_from_checkpoint=True)
    assert StopReason.ABORTED in [episode.stop_reason for episode in resumed.seen[0]]
    assert resumed.collector.metrics()["total/episodes"] == 128 * 6


def short(completion_ids, **_):
    return [-len(ids) / 100 for ids in completion_ids]


@pytest.mark.parametrize("staleness", [0, 1])
def test_lora_a_further_reward_and_staleness(tiny_model, tmp_path, staleness):
    trainer = Watched(
        tiny_model,
        short,
        arguments(tmp_path, beta=0.1),
        peft_config=LoraConfig(r=4, target_modules="all-linear"),
        doomcut=load_config(cue_config(tiny_model), [f"training.max_staleness={staleness}"]),
    )
    trainer.train()
    assert (
        max(weight.abs().max() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
        > 0.01
    )
    assert trainer.state.log_history[0]["rewards/short/mean"] < 0
    assert all(0 <= step - batch[0].policy_version <= staleness for step, batch in enumerate(trainer.seen, 1))


def test_two_steps_on_smollm2(ray_cluster, tmp_path):
    config = load_config("quickstart", ["model.warm_start=null", "limits.turns=2", "limits.reply_tokens=6"])
    trainer = Watched(
        SMOLLM,
        short,
        arguments(tmp_path, max_steps=2, per_device_train_batch_size=2, learning_rate=1e-5),
        doomcut=load_config(config, ["workers.count=1", "workers.threads=1"]),
    )
    trainer.train()
    assert [batch[0].policy_version for batch in trainer.seen] == [1, 2]
    assert np.isfinite(trainer.state.log_history[0]["grad_norm"])


@pytest.mark.slow
def test_two_ranks_share_one_collector(tiny_model, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    launch |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    # As under torchrun, but with a store that listens on loopback alone.
    with socket.create_server(("127.0.0.1", port)) as server:
        store = torch.distributed.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
        )
    script = [sys.executable, REPOSITORY / "tests" / "support" / "two_ranks.py", tiny_model, tmp_path]
    outside = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    ranks = [subprocess.Popen(script, env=outside | launch | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
    try:
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    del store
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert (first["uses_ray"], second["uses_ray"], first["inherited"]) == (True, False, [])
    assert first["weights"] == second["weights"]
    # Groups of 2 with 3 rows on each rank: the middle group spans them.
    for ours, theirs, whole in zip(first["advantages"], second["advantages"], first["expected"], strict=True):
        assert ours + theirs == pytest.approx(whole, abs=1e-5)


def test_options_that_bias_are_set_or_named(tiny_model, tmp_path, caplog):
    args = arguments(tmp_path, mask_truncated_completions=True, top_p=0.9, entropy_coef=0.1)
    trainer = GRPOTrainer(
        tiny_model, args=args, doomcut=cue_config(tiny_model) | {"sampling": {"constrain": "format"}}
    )
    assert (trainer.loss_type, trainer.scale_rewards, trainer.mask_truncated_completions) == (
        "dr_grpo",
        "none",
        False,
    )
    for name in (
        "loss_type",
        "scale_rewards",
        "mask_truncated",
        "top_p",
        "entropy_coef",
        "sampling.constrain",
    ):
        assert name in caplog.text
    assert trainer.collector.config.sampling.top_p == 0.9


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({"train_dataset": Dataset.from_dict({"prompt": ["hello"]})}, [], "needs a column `task`"),
        ({"train_dataset": Dataset.from_dict({"task": ["slime blok"]})}, [], "no task 'slime blok'"),
        ({"tools": [short]}, [], "tools cannot be used"),
        ({}, ["sampling.temperature=0.5"], "set it there"),
        ({}, ["gate.audit_probability=0"], "audit_probability above 0"),
    ],
)
def test_mistakes_are_named(tiny_model, tmp_path, options, overrides, message):
    with pytest.raises(ValueError, match=message):
        GRPOTrainer(
            tiny_model, args=arguments(tmp_path), doomcut=load_config("small-policy", overrides), **options
        )


def test_the_recipe_trains_when_shrunk_to_a_cpu(ray_cluster, tiny_model, tmp_path, monkeypatch):
    recipe = (REPOSITORY / "examples" / "trl_grpo.py").read_text()
    for large, small in {
        "Qwen/Qwen2.5-7B-Instruct": tiny_model,
        "steps=128,": "steps=4, use_cpu=True, bf16=False,",
        "max_steps=200": "max_steps=1",
        '"bfloat16"': '"float32"',
        '"wandb"': '"none"',
        '"workers.count=4", "workers.devices=[4,5,6,7]"': (
            '"env.prompt=plain", "limits.turns=1", "limits.reply_tokens=4", "probes.layers=[1]"'
        ),
    }.items():
        assert large in recipe
        recipe = recipe.replace(large, small)
    monkeypatch.chdir(tmp_path)
    exec(recipe, {"__name__": "__main__"})
    gate = json.loads((tmp_path / "runs/trl-grpo/checkpoint-1/doomcut/gate.json").read_bytes())
    assert gate["accounts"]["episodes"] == 8
