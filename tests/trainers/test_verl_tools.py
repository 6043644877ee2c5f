"""The gate in verl's own tool loop: examples/verl_tools through the real `fit()` and FSDP workers."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

pytestmark = pytest.mark.verl
pytest.importorskip("verl", reason="run by `make test-verl`")

import ray
import transfer_queue as tq
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.trainer.ppo.core_algos import compute_gae_advantage_return
from verl.trainer.ppo.v1 import PPOTrainer, PPOTrainerSync, get_trainer_cls
from verl.trainer.ppo.v1.trainer_base import TRAINER_REGISTRY
from verl.utils import tensordict_utils
from verl.utils.config import validate_config

import doomcut
from doomcut.rollout.gating.adapting import task_name
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.named_rewards import SuccessRule
from doomcut.rollout.gating.outcome import Outcome
from doomcut.rollout.trainers.advantages import gae_of_outcomes
from doomcut.rollout.trainers.verl import tool_loop
from doomcut.rollout.trainers.verl.advantages import AdvantageWriter, group_advantages
from doomcut.rollout.trainers.verl.records import RECORD, Record
from doomcut.rollout.trainers.verl.rows import Rows
from doomcut.rollout.trainers.verl.success import succeeded
from support import REPOSITORY, verl_cpu, verl_pages
from support.gates import settle
from support.models import tiny_llama
from support.tracking import wandb_points

GATE = "trainer.v1.doomcut"
FIELDS = ("prompts", "responses", "response_mask", "rm_scores", "advantages", "returns", "extra_fields")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The example runs up to its launch of verl, and leaves its data and its arguments."""
    folder, tokenizer = tmp_path_factory.mktemp("verl-tools"), verl_pages.tokenizer()
    tiny_llama(vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    launch = f'[ "$1" = -m ] || exec {sys.executable} "$@"\nshift 2\nprintf "%s\\n" "$@" > arguments'
    (folder / "python").write_text(f"#!/bin/sh\n{launch}")
    (folder / "python").chmod(0o755)
    env = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run([REPOSITORY / "examples/verl_tools/run.sh", "grpo"], cwd=folder, env=env, check=True)
    return folder


@pytest.fixture(scope="module")
def machine():
    with verl_cpu.cluster(), verl_cpu.machine(verl_pages.Reader) as made:
        yield made


@pytest.fixture(autouse=True)
def refits_serve_the_next_step(monkeypatch):
    """A default gate would take up its first fit a step later, and these jobs have only two."""
    monkeypatch.setattr(tool_loop, "as_gate", partial(tool_loop.as_gate, spawn=inline))


@pytest.fixture
def configure(job, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))

    def configure(*settings, plain=False):
        example = (job / "arguments").read_text().splitlines()
        return verl_cpu.verl_config(
            *(each for each in example if not (plain and "trainer.v1" in each)),
            *verl_cpu.ON_A_CPU,
            *(f"{role}.model.path={job}/model" for role in ("actor_rollout_ref", "critic")),
            *(
                f"data.{key}_files={job}/{name}.parquet"
                for key, name in [("train", "train"), ("val", "test")]
            ),
            *("data.val_max_samples=8", "data.seed=0", "+data.apply_chat_template_kwargs.motto=Onward"),
            *("trainer.total_training_steps=2", "trainer.val_before_train=false", "trainer.logger=[wandb]"),
            *(f"+data.cache_dir={job}", f"trainer.default_local_dir={tmp_path}"),
            *[f"+{GATE}.timeout=60", f"+{GATE}.log_all=true"] * (not plain),
            *settings,
        )

    return configure


def train(machine, config, holds=0):
    ray.get(machine.server.forget.remote(holds))
    validate_config(config, use_reference_policy=False, use_critic=config.algorithm.adv_estimator == "gae")
    trainer = machine.trainer(config)
    steps = verl_cpu.watch(trainer, *FIELDS, *["values"] * trainer.use_critic)
    machine.fit(trainer)
    return trainer, steps


def outcome_of(row):
    """With the reward worked out from the text, and not from what the trainer made of it."""
    example = Record.decode(row["extra_fields"][RECORD]).episode
    reward = float("Answer: " in verl_pages.tokenizer().decode(row["responses"]))
    return example.with_reward(reward, 1).outcome


def by_turn(row, field):
    """The values at each reply's tokens."""
    mask = row["response_mask"].numpy()
    starts = np.flatnonzero(np.diff(mask, prepend=0) == 1)
    parts = zip(np.split(row[field].numpy(), starts)[1:], np.split(mask, starts)[1:], strict=True)
    return [values[own == 1] for values, own in parts]


def scaled_advantages(group, scale):
    rows = doomcut.advantages(map(outcome_of, group))
    return [np.divide(row, scale.group_std * scale.episodes) for row in rows]


def groups_of(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row["key"].split("_")[0]].append(row)
    return groups.values()


def test_settled_prompts_are_replaced_and_the_step_stays_full(machine, configure, tmp_path):
    one_step = ("trainer.total_training_steps=1", "data.shuffle=false", "trainer.resume_mode=disable")
    _, [before] = train(machine, configure(*one_step))
    tasks = sorted({outcome_of(row).task for row in before})
    settle(doomcut.Gate(guarantee="expected"), tasks[:18]).save(tmp_path / "gate")

    trainer, [rows] = train(machine, configure(*one_step, f"+{GATE}.path={tmp_path}/gate"))
    groups = list(groups_of(rows))
    assert [len(group) for group in groups] == [4] * 24
    assert trainer.gate.metrics()["groups/passed_over"] > 18
    prompts = {outcome_of(row).task: row["prompts"].tolist() for row in before}
    for group in groups:
        outcomes = list(map(outcome_of, group))
        assert {outcome.group_weight for outcome in outcomes} == {10 if outcomes[0].task in tasks[:18] else 1}
        for row, expected in zip(group, scaled_advantages(group, trainer.scales[0]), strict=True):
            assert row["prompts"].tolist() == prompts[outcomes[0].task]
            assert by_turn(row, "advantages")[0] == pytest.approx(expected[0], abs=1e-5)
    assert 0 < sum(outcome_of(group[0]).task in tasks[:18] for group in groups) < 12


def test_grpo_aborts_logs_and_resumes(machine, configure, tmp_path, caplog):
    trainer, steps = train(machine, configure(f"trainer.rollout_data_dir={tmp_path}/dump"))
    outcomes = [outcome_of(row) for row in steps[1]]
    aborted = [row for row, outcome in zip(steps[1], outcomes, strict=True) if outcome.aborted]
    assert len(aborted) > 5
    assert len({outcome.task for outcome in outcomes}) == 24
    for row in aborted:
        assert "Error" in trainer.tokenizer.decode(row["responses"])
        assert "reward_extra_info" not in row["extra_fields"]  # the reward function was not called
    assert trainer.tokenizer.decode(steps[1][0]["prompts"]).startswith("Onward")
    for group in groups_of(steps[1]):
        for row, expected in zip(group, scaled_advantages(group, trainer.scales[1]), strict=True):
            for found, number in zip(by_turn(row, "advantages"), expected, strict=True):
                assert found == pytest.approx(number, abs=1e-5)

    dump = {row["uid"]: row for row in map(json.loads, (tmp_path / "dump/2.jsonl").read_text().splitlines())}
    for row, outcome in zip(steps[1], outcomes, strict=True):
        assert dump[row["key"]]["doomcut_aborted"] is outcome.aborted
        assert dump[row["key"]]["doomcut_reward"] == outcome.reward

    first, last = wandb_points(tmp_path)
    assert (first["doomcut/episodes/aborted"], last["doomcut/episodes/aborted"]) == (0, len(aborted))
    assert (last["doomcut/episodes/total"], last["doomcut/gate/unanswered"]) == (2 * 96, 0)  # no validation
    assert last["doomcut/episodes/counted_in_characters"] == last["doomcut/episodes/lost"] == 0
    assert last["critic/score/mean"] == pytest.approx(np.mean([each.corrected_reward for each in outcomes]))
    assert last["response_length/mean"] < first["response_length/mean"]
    assert min(last["actor/grad_norm"], last["doomcut/payoff/net_gain_estimated"]) > 0
    # The scripted server is not the model that is trained.
    assert last["doomcut/sampler/logprob_gap_max"] >= last["doomcut/sampler/logprob_gap"] > 1
    assert "differ from the trainer's" in caplog.text
    assert last["val-aux/num_turns/min"] >= 10  # each ran to its end
    assert trainer.config.actor_rollout_ref.actor.loss_agg_mode == "token-mean"  # verl's default is kept

    resumed, [rows] = train(machine, configure("trainer.total_training_steps=3", "trainer.logger=[console]"))
    assert sum(outcome_of(row).aborted for row in rows) > 5
    assert (resumed.gate.metrics()["episodes/total"], resumed.gate.next_visit) == (3 * 96, 3 * 24)


def test_ppo_by_a_column_with_few_shot_prompts_and_another_loop(machine, configure, job, tmp_path, caplog):
    table = pd.read_parquet(job / "train.parquet")[:64]
    shot = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
    # The last but one names no page, on which the scripted server raises.
    table["prompt"] = [shot[:1] if at == 62 else [*shot, *own] for at, own in enumerate(table["prompt"])]
    table["agent_name"] = (["tool_agent"] * 7 + ["single_turn_agent"]) * 8
    table.to_parquet(tmp_path / "mixed.parquet")
    settings = f"data.train_files={tmp_path}/mixed.parquet", "data.train_batch_size=32", "data.shuffle=false"
    settings += ("actor_rollout_ref.actor.ppo_mini_batch_size=32",)
    trainer, steps = train(machine, configure("algorithm.adv_estimator=gae", *settings))
    assert caplog.text.count("single_turn_agent are not gated") == 1
    gated = [row for row in steps[1] if RECORD in row["extra_fields"]]
    assert len(steps[1]) - len(gated) == 16
    tokens_of_all_rows = np.mean([row["response_mask"].sum() for row in steps[0]])
    assert trainer.scales[1].tokens == pytest.approx(tokens_of_all_rows, rel=0.03)
    # The first step had no aborts, and the second is whitened as that one was.
    unwhitened = torch.cat([(row["returns"] - row["values"])[row["response_mask"] == 1] for row in steps[0]])
    mean = unwhitened.mean().item()
    std = unwhitened.std(correction=0).item() * trainer.scales[1].episodes
    for row in steps[1]:
        # With gamma and lambda at 1, an advantage is a turn's corrected reward less its value, weighted.
        outcome = outcome_of(row) if RECORD in row["extra_fields"] else Outcome("", 1, 0.0, False)
        advantages, values = by_turn(row, "advantages"), by_turn(row, "values")
        assert len(advantages) == outcome.turns
        assert advantages[0] * std == pytest.approx(outcome.corrected_reward - values[0] - mean, abs=1e-4)
        last = outcome.forecasts[outcome.turns] if outcome.aborted else outcome.reward
        weight = outcome.turn_weights[-1]
        assert advantages[-1] * std == pytest.approx((last - values[-1] - mean) * weight, abs=1e-4)
    last = wandb_points(tmp_path)[-1]
    assert last["doomcut/episodes/aborted"] == sum(outcome_of(row).aborted for row in gated) > 5
    assert (last["doomcut/episodes/total"], last["doomcut/episodes/lost"]) == (2 * 112 - 4, 4)
    assert min(last["actor/grad_norm"], last["critic/grad_norm"]) > 0
    assert [key for key in last if "payoff/" in key] == ["doomcut/payoff/token_ratio_estimated"]


@pytest.mark.parametrize("estimator", ["grpo", "gae"])
def test_shadow_mode_is_plain_verl_and_aborts_keep_its_scale(
    machine, configure, tmp_path, monkeypatch, estimator
):
    runs = []
    # In this job the forecast baseline removes most of the noise, and with it most of GRPO's norm.
    aborting = [f"++{GATE}.log_all=false", *[f"+{GATE}.baseline=group"] * (estimator == "grpo")]
    for name, settings in [("plain", []), ("shadow", [f"+{GATE}.mode=shadow"]), ("abort", aborting)]:
        (tmp_path / name).mkdir()
        monkeypatch.setenv("WANDB_DIR", str(tmp_path / name))
        common = f"algorithm.adv_estimator={estimator}", "trainer.save_freq=-1", "trainer.test_freq=-1"
        trainer, steps = train(machine, configure(*common, *settings, plain=not settings))
        config = OmegaConf.to_container(trainer.config)
        config["trainer"]["v1"].pop("doomcut", None)
        rows = [
            sorted(step, key=lambda row: (row["prompts"].tolist(), row["responses"].tolist()))
            for step in steps
        ]
        runs.append((trainer, config, rows[0] + rows[1], wandb_points(tmp_path / name)))
    (plain, *theirs), (_, *ours), (gated, *_, points) = runs
    assert gated.gate.metrics()["episodes/aborted"] > 5
    for key in ["actor/grad_norm", *["critic/grad_norm"] * (estimator == "gae")]:
        ratios = [point[key] / their[key] for point, their in zip(points, theirs[2], strict=True)]
        assert ratios[0] == pytest.approx(1, abs=0.1)  # before any abort
        assert 0.5 < ratios[1] < 2
    assert {key.split("/")[1] for point in points for key in point if "doomcut" in key} == {"verdict"}
    assert points[-1]["doomcut/verdict/tokens_saved_estimated"] > 0
    assert type(plain) is PPOTrainerSync
    assert ours[0] == theirs[0]
    for row, their in zip(ours[1], theirs[1], strict=True):
        for field in FIELDS[:4]:
            assert row[field].tolist() == their[field].tolist()
        for field in ("advantages", "returns"):  # rows are summed in the order in which they ended
            assert torch.allclose(row[field], their[field], atol=1e-4)
    losses = ["actor/pg_loss", "actor/grad_norm", *["critic/vf_loss"] * (estimator == "gae")]
    for point, their in zip(ours[2], theirs[2], strict=True):
        assert [point[key] for key in losses] == pytest.approx([their[key] for key in losses], 1e-4, 1e-6)
    assert sum(outcome_of(row).flag_turn is not None for row in ours[1]) > 5
    assert [key for key in ours[2][-1] if "payoff/" in key] == ["doomcut/payoff/token_ratio_estimated"]


ASYNC = {
    "colocate_async": ["actor_rollout_ref.actor.ppo_mini_batch_size=8"],
    "separate_async": [
        "trainer.v1.separate_async.parameter_sync_step=2",
        "actor_rollout_ref.actor.ppo_mini_batch_size=4",
        "actor_rollout_ref.rollout.nnodes=1",
        "actor_rollout_ref.rollout.n_gpus_per_node=1",
        "actor_rollout_ref.rollout.checkpoint_engine.backend=nccl",
    ],
}


@pytest.mark.parametrize("mode", ASYNC)
def test_an_asynchronous_mode_aborts_passes_over_and_resumes(machine, configure, tmp_path, caplog, mode):
    prompts = pd.read_parquet(configure().data.train_files)[:24]
    prompts.to_parquet(tmp_path / "pool.parquet")
    tasks = [task_name([row.prompt, row.extra_info]) for row in prompts.itertuples()]
    settle(doomcut.Gate(guarantee="expected"), tasks[:8]).save(tmp_path / "gate")
    settings = [
        *(f"trainer.v1.trainer_mode={mode}", *ASYNC[mode], f"data.train_files={tmp_path}/pool.parquet"),
        *(f"+{GATE}.path={tmp_path}/gate", "trainer.test_freq=-1", "data.train_batch_size=8"),
        *("algorithm.filter_groups.enable=true", "actor_rollout_ref.actor.entropy_coeff=0.01"),
    ]
    trainer, updates = train(machine, configure(*settings, "trainer.total_training_steps=7"), holds=1)
    assert isinstance(trainer, TRAINER_REGISTRY[mode])
    assert "The gate takes over its job" in caplog.text
    assert "biases" not in caplog.text

    for rows, scale in zip(updates, trainer.scales, strict=True):
        for group in groups_of(rows):
            for row, expected in zip(group, scaled_advantages(group, scale), strict=True):
                found = [values[0] for values in by_turn(row, "advantages")]
                assert found == pytest.approx(expected / scale.varied_share, rel=1e-4, abs=1e-5)
    rows = [row for update in updates for row in update]
    assert sum(outcome_of(row).aborted for row in rows) > 5
    # An episode that an update interrupted in its second reply was still scored after that.
    spanning = [row["extra_fields"] for row in rows]
    spanning = [each for each in spanning if each["min_global_steps"] < each["max_global_steps"]]
    scores = [Record.decode(each[RECORD]).episode.scores for each in spanning]
    assert any(len(each) > 1 for each in scores)
    assert not any(None in each for each in scores)

    points = wandb_points(tmp_path)
    last = points[-1]
    assert all("doomcut/verdict/seconds_saved_estimated" in point for point in points)
    assert last["doomcut/verdict/groups_passed_over"] > 5
    assert last["doomcut/verdict/speedup_estimated_low"] > 0
    assert 3 * 32 <= last["doomcut/episodes/total"] <= 7 * 32
    assert last["doomcut/episodes/lost"] == last["doomcut/gate/unanswered"] == 0

    more = ("trainer.total_training_steps=10", "trainer.logger=[console]")
    resumed, updates = train(machine, configure(*settings, *more))
    assert resumed.gate.metrics()["episodes/total"] > last["doomcut/episodes/total"]
    examples = [Record.decode(row["extra_fields"][RECORD]).episode for update in updates for row in update]
    assert not any(None in example.scores for example in examples)
    assert "not answering" not in caplog.text


@pytest.mark.parametrize("mode", ASYNC)
def test_shadow_mode_leaves_an_asynchronous_mode_as_it_is(machine, configure, mode):
    settings = [
        f"trainer.v1.trainer_mode={mode}",
        *ASYNC[mode],
        "trainer.save_freq=-1",
        "trainer.test_freq=-1",
    ]
    settings.append("data.train_batch_size=8")
    configs = []
    for gate in ([], [f"+{GATE}.mode=shadow"]):
        trainer, updates = train(machine, configure(*settings, *gate, plain=not gate))
        configs.append(OmegaConf.to_container(trainer.config))
        # Which groups a step gets is up to the scheduler. Each must have verl's own advantages.
        for group in groups_of(row for update in updates for row in update):
            rewards = torch.stack([row["rm_scores"].sum() for row in group])
            expected = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            assert [row["advantages"][0] for row in group] == pytest.approx(expected.tolist(), abs=1e-5)
    del configs[1]["trainer"]["v1"]["doomcut"]
    assert configs[0] == configs[1]
    assert trainer.gate.metrics()["episodes/total"] >= 32
    assert trainer.gate.metrics()["episodes/aborted"] == 0


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.9, 0.7)])
def test_gae_at_an_abort_is_verls_on_average(gamma, lam):
    mask, values = np.array([[1, 1, 0, 1, 0, 1, 1]]), np.random.default_rng(0).normal(size=(1, 7))
    forecasts = {"forecasts": (0.5, 0.2, 0.1), "variances": (0.25, 0.16, 0.09), "flag_turn": 1}
    audit = Outcome("t", 3, 1.0, True, audit_probability=0.2, chances=(1, 0.5, 0.2), **forecasts)
    stopped = replace(audit, reward=None, success=None, aborted=True)
    early = replace(stopped, turns=1, audit_probability=0.5, chances=(1, 0.5), forecasts=(0.5, 0.2))
    masks = mask * (np.arange(7) < np.array([[3], [5], [7]]))
    outcomes = [early, replace(stopped, turns=2), audit]
    starts = [[0], [0, 3], [0, 3, 5]]
    advantages, _ = gae_of_outcomes(
        outcomes, starts, masks > 0, values.repeat(3, axis=0), gamma=gamma, lam=lam
    )
    found = np.array([0.5, 0.3, 0.2]) @ advantages
    tensors = map(torch.tensor, (np.eye(7)[-1:], values, mask))
    returns = compute_gae_advantage_return(*tensors, gamma, lam)[1].numpy()
    assert found == pytest.approx(((returns - values) * mask)[0])


def test_an_episode_in_parts_counts_once_and_an_error_not_at_all():
    keys, rewards = ["a_0_1", "a_0_0", "a_1_0", "a_2_0", "a_3_0", "b_0_0"], [1.0, 9.0, 0.0, 0.5, None, 1.0]
    found = group_advantages(keys, [Outcome("", 1, reward, None) for reward in rewards])
    assert found == [[0.75], [0.75], [-0.75], [0.0], [0.0], [1.0]]


@pytest.mark.parametrize(
    ("settings", "reward", "result", "expected"),
    [
        ({}, 1.0, {"acc": 1.0}, True),  # a bare number
        ({}, 0.6, {"acc": 1.0, "overlong_reward": -0.4, "overlong": True}, True),
        ({}, 1.0, {"score": 1.0, "acc": np.False_, "format": 1.0, "pred": "7"}, False),
        ({}, 0.5, {"score": 0.5, "success": True, "format": -0.5}, True),
        ({}, 1.0, {"score": 1.0, "calls": 3, "errors": 1}, True),
        ({"success_at": 1.5}, 1.2, {"score": 1.2, "acc": 1.0}, False),
    ],
)
def test_success_follows_verls_own_conventions(settings, reward, result, expected):
    assert succeeded(SuccessRule.of(None, doomcut.Gate(**settings)), reward, result) is expected


def test_a_shaped_result_that_does_not_say_what_is_a_success_is_refused():
    with pytest.raises(ValueError, match="parts 'right', 'format'"):
        succeeded(SuccessRule.of(None, doomcut.Gate()), 0.2, {"score": 0.2, "right": 0, "format": 0.2})


def test_the_keys_of_a_reward_model_that_shares_the_gpus_are_read(machine):
    masks = torch.nested.as_nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    # As verl writes them.
    fields = {"uid": ["a", "b"], "response_mask": masks, "acc": np.array([True, False])}
    keys = ["a_0_0", "b_0_0"]
    batch = tq.kv_batch_put(keys, "train", fields=tensordict_utils.get_tensordict(fields), tags=[{}, {}])
    try:
        assert Rows(batch).values_of(["acc", "success"]) == [{"acc": True}, {"acc": False}]
    finally:
        tq.kv_clear(keys=keys, partition_id="train")


def test_a_frozen_gate_aborts_in_the_first_step(machine, configure, tmp_path):
    def log(number):
        wins, name = number % 2, f"{number:08x}"
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "read_page", "arguments": name}}]}
        answer = {"role": "tool", "content": f"Go to page {name}." if wins else "Error: no such page."}
        messages = [{"role": "user", "content": "Find the code."}, *[call, answer] * 4, call]
        return {"task": name, "reward": wins, "messages": messages}

    doomcut.Gate.fit(map(log, range(200))).save(tmp_path / "gate")
    settings = "algorithm.adv_estimator=rloo", "trainer.total_training_steps=1", "trainer.test_freq=-1"
    _, [rows] = train(machine, configure(f"+{GATE}.path={tmp_path}/gate", f"~{GATE}.guarantee", *settings))
    assert sum(outcome_of(row).aborted for row in rows) > 5
    assert all(row["advantages"].isfinite().all() for row in rows)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"+{GATE}.recal=0.8", "unknown key trainer.v1.doomcut.recal; the keys are"),
        (f"++{GATE}.recall=2", "recall"),
        (f"+{GATE}.every_tokens=64", "does not pause inside a reply"),
        (f"+{GATE}.audit_probability=0", "audit_probability above 0"),
        (f"+{GATE}.aim=collection", "a trainer cannot use aim"),
        ("+doomcut.recall=0.8", r"write \+trainer.v1.doomcut.recall"),
        ("+doomcut.gate.audit_probability=0.3", r"names no env.*remove \+doomcut"),
        (f"++{GATE}.timeout=0", "timeout"),
        ("algorithm.adv_estimator=remax", "gae, grpo or rloo"),
        ("algorithm.use_kl_in_reward=true", "use_kl_in_reward"),
        ("skip.rollout_tq.enable=true", "has not seen"),
    ],
)
def test_what_cannot_be_honoured_is_refused(machine, configure, setting, message):
    with pytest.raises(ValueError, match=message):
        get_trainer_cls("sync")(configure(setting))


def test_the_legacy_trainer_is_refused(configure):
    from verl.trainer.main_ppo import main

    with pytest.raises(ValueError, match=r"needs trainer\.use_v1=true"):
        main(configure("trainer.use_v1=false"))
    validate_config(configure("trainer.use_v1=false", plain=True), False, False)


def test_the_mode_doomcut_never_silently_replaces_another(machine, configure, monkeypatch, caplog):
    from verl.trainer import main_ppo

    monkeypatch.setattr(main_ppo, "run_ppo", lambda *_, **__: pytest.fail("the job was started"))
    modes = ["trainer.v1.trainer_mode=colocate_async", "trainer.v1.trainer_mode=doomcut"]
    config = configure(*modes, plain=True)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="replace your mode colocate_async"):
        patch.setattr(
            HydraConfig.instance(), "cfg", OmegaConf.create({"hydra": {"overrides": {"task": modes}}})
        )
        main_ppo.main(config)
    # A mode that a config file gave is gone by the time that we see the config.
    trainer = get_trainer_cls("doomcut")(config)
    assert isinstance(trainer, PPOTrainerSync)
    assert trainer.gate.settings.mode == "abort"
    assert "runs verl's synchronous trainer" in caplog.text


def test_a_user_s_own_trainer_class_is_gated_only_on_request(machine, configure):
    class Mine(get_trainer_cls("sync")):
        def __init__(self, config, label):
            super().__init__(config)
            self.label = label

    assert type(Mine(configure(plain=True), "plain")) is Mine
    gated = Mine(configure(), label="gated")
    assert isinstance(gated, Mine)
    assert (gated.label, gated.gate.settings.mode) == ("gated", "abort")


def test_notices_name_what_biases_or_goes_unused(machine, configure, tmp_path, caplog):
    (tmp_path / "loops.yaml").write_text("- {name: tool_agent, _target_: mine.Loop}")
    trainer = get_trainer_cls("sync")(
        configure(
            *("actor_rollout_ref.actor.use_kl_loss=true", "actor_rollout_ref.rollout.top_p=0.9"),
            *("algorithm.filter_groups.enable=true", "++data.gen_batch_size=72", f"+{GATE}.skip_below=0.2"),
            f"actor_rollout_ref.rollout.agent.agent_loop_config_path={tmp_path}/loops.yaml",
        )
    )
    assert trainer.gate.settings.skip_below == 0
    assert trainer.config.data.gen_batch_size is None
    prompts = tensordict_utils.get_tensordict({"raw_prompt": [[{"role": "user", "content": "Hello."}]]})
    assert trainer.rollouts.route(prompts) == [None]
    assert list(prompts["agent_name"]) == ["tool_agent"]  # the job's own loop of that name is not replaced
    for name in ("top_p", "filter_groups", "skip_below", "are not gated"):
        assert name in caplog.text


@pytest.mark.parametrize(
    ("kind", "name"),
    [(ToolAgentLoop, "_handle_processing_tools_state"), (PPOTrainer, "_compute_advantage")],
)
def test_a_changed_private_method_is_named_at_the_start(machine, configure, monkeypatch, kind, name):
    monkeypatch.setattr(kind, name, lambda self, other: None)
    with pytest.raises(RuntimeError, match=f"{kind.__name__}.{name} has changed"):
        get_trainer_cls("sync")(configure())


def test_a_success_after_steps_of_tiny_advantages_is_not_whitened_into_the_hundreds(configure):
    writer = AdvantageWriter(configure(), has_critic=True, samples_dynamically=False)
    weights = np.ones((256, 1))
    advantages = np.random.default_rng(0).normal(0, 1e-3, weights.shape)
    writer._whitened(advantages, weights)
    advantages[0] = 1
    assert writer._whitened(advantages, weights).std() == pytest.approx(10, rel=0.01)
