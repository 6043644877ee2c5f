"""The gate in the tool loop of TRL's real GRPOTrainer, on a CPU."""

import itertools
import math
import pickle
import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import doomcut
from doomcut.rollout.gating.background import inline
from doomcut.rollout.gating.draws import audit_draw
from doomcut.rollout.gating.outcome import Outcome
from doomcut.rollout.gating.scale import step_scale
from doomcut.rollout.trainers.trl import GRPOTrainer
from doomcut.rollout.trainers.trl.lockstep import needs_lockstep
from doomcut.rollout.trainers.trl.rewards import (
    estimate_reward_figures,
    judge_successes,
    success_rule,
    total_rewards,
)
from doomcut.rollout.trainers.trl.tool_episodes import column_names_tasks, name_task
from support import REPOSITORY, toy, two_ranks
from support.gates import settle
from support.tracking import wandb_points
from support.trl_safes import (
    EXAMPLE,
    PUZZLES,
    Safe,
    arguments,
    call,
    job,
    record,
    record_outcomes,
    teach,
    tool_model,
    tool_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return teach(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def eager(agent, tmp_path_factory):
    """The folder of a gate that has seen 128 episodes, and aborts at once."""
    folder, settings = tmp_path_factory.mktemp("eager"), {"recall": 0.7, "guarantee": "expected"}
    settings["log_all"] = True
    trainer = GRPOTrainer(**job(agent, folder, per_device_train_batch_size=64, max_steps=2), gate=settings)
    trainer.train()
    trainer.gate.save(folder / "gate")
    return str(folder / "gate")


def test_shadow_mode_and_off_are_plain_trl(agent, eager, tmp_path):
    def run(kind, **gate):
        options = {"beta": 0.1, "num_iterations": 2, "gradient_accumulation_steps": 2, "max_steps": 4}
        trainer = kind(**job(agent, tmp_path, learning_rate=1e-3, **options), **gate)
        batches = record(trainer, "_generate_and_score_completions")
        trainer.train()
        log = [
            {
                key: value
                for key, value in point.items()
                if not key.startswith("doomcut/") and "time" not in key
            }
            for point in trainer.state.log_history[:-1]
        ]
        tensors = [{key: value.tolist() for key, value in batch.items()} for _, batch in batches]
        weights = [weight.tolist() for weight in trainer.model.parameters()]
        draws = torch.get_rng_state().tolist(), random.getstate(), pickle.dumps(np.random.get_state())
        return trainer, (trainer.args.to_dict(), tensors, log, weights, draws)

    _, plain = run(trl.GRPOTrainer)
    state = doomcut.Gate.load(eager).snapshot()
    state.next_fit_at = 0  # a refit must not touch TRL's random numbers either
    watching = doomcut.Gate.load(state, mode="shadow", log_all=True)
    fits = watching.metrics()["gate/fits"]
    trainer, shadow = run(GRPOTrainer, gate=watching)
    assert shadow == plain
    payoff = [key for key in trainer.state.log_history[0] if "payoff/" in key]
    assert payoff == ["doomcut/payoff/token_ratio_estimated"]  # TRL's own advantages gain nothing
    assert watching.metrics()["gate/fits"] > fits
    assert any(example.outcome.flag_turn for example in watching.snapshot().window)
    trainer, off = run(GRPOTrainer, gate={"mode": "off"})
    assert off == plain
    assert trainer.gate.metrics()["episodes/total"] == 64


def test_the_example_aborts_and_logs_to_wandb(agent, tmp_path, monkeypatch):
    import wandb

    script = EXAMPLE.read_text()
    for large, small in {
        "Qwen/Qwen2.5-0.5B-Instruct": agent,
        "max_steps=200,": "max_steps=10, use_cpu=True, bf16=False,",
        "puzzle(seed) for": "puzzle(seed % 3) for",
        '"recall": 0.9': '"recall": 0.9, "log_all": True',
    }.items():
        assert large in script
        script = script.replace(large, small)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    wandb.teardown()  # W&B reads its variables once, which may have been in an earlier test
    exec(script, {"__name__": "__main__"})
    wandb.finish()
    points = [point for point in wandb_points(tmp_path) if "train/doomcut/episodes/total" in point]
    assert [point["train/doomcut/episodes/total"] for point in points] == list(range(64, 641, 64))
    last = points[-1]
    assert {f"train/doomcut/{key}" for key in doomcut.Gate().metrics()} <= last.keys()
    assert last["train/doomcut/episodes/aborted"] > 0
    assert last["train/doomcut/saved/tokens_estimated"] > 0
    assert last["train/doomcut/recall/bound"] >= 0.9
    mean = np.mean([point["train/reward"] for point in points])
    # Each step's estimate rests on its own audits, and the gate's on those of the whole run.
    assert mean == pytest.approx(last["train/doomcut/reward/mean_estimated"], abs=0.02)


def test_a_settled_task_s_groups_are_replaced_and_the_rest_are_weighted(agent, tmp_path):
    settled = name_task(PUZZLES[0], PUZZLES[0]["prompt"])
    gate = settle(doomcut.Gate(), [settled])
    options = job(agent, tmp_path, per_device_train_batch_size=64, num_generations=2, max_steps=1)
    options["train_dataset"] = Dataset.from_list(PUZZLES[:2] * 16)
    trainer = GRPOTrainer(**options, gate=gate)
    scored = record(trainer, "_calculate_rewards")
    batches = record(trainer, "_generate_and_score_completions")
    closed = record_outcomes(gate)
    trainer.train()

    [((ran, *_), _)], [(_, tensors)], [outcomes] = scored, batches, closed
    assert gate.metrics()["groups/passed_over"] > 10
    ran_settled = [row["code"] == PUZZLES[0]["code"] for row in ran]
    assert len(ran_settled) == 64
    assert 0 < sum(ran_settled) < 20
    assert [outcome.task == settled for outcome in outcomes] == ran_settled
    weights = [outcome.group_weight for outcome in outcomes]
    assert weights == [10 if each else 1 for each in ran_settled]
    groups = [outcomes[first : first + 2] for first in range(0, 64, 2)]
    scale = step_scale(None, groups)
    expected = [
        row[0] / scale.group_std / scale.episodes for group in groups for row in doomcut.advantages(group)
    ]
    assert tensors["advantages"][:, 0].tolist() == pytest.approx(expected, abs=1e-5)
    rewards = [outcome.reward for outcome in outcomes]
    assert trainer.state.log_history[0]["reward"] == pytest.approx(np.average(rewards, weights=weights))


def test_the_gradient_keeps_its_size_and_the_log_holds_the_verdict_alone(agent, eager, tmp_path, caplog):
    def logged(kind, **gate):
        trainer = kind(**job(agent, tmp_path, per_device_train_batch_size=32, max_steps=7), **gate)
        trainer.train()
        return trainer.state.log_history[:-1]

    plain = logged(trl.GRPOTrainer)
    ours = logged(GRPOTrainer, gate={"path": eager, "log_all": False})
    norms = [np.median([point["grad_norm"] for point in log]) for log in (ours, plain)]
    assert 0.5 < norms[0] / norms[1] < 2
    verdict_keys = {f"doomcut/{key}" for key in doomcut.Gate().verdict().metrics()}
    assert all(point.keys() - plain[0].keys() == verdict_keys for point in ours)
    assert ours[-1]["doomcut/verdict/tokens_saved_estimated"] > 0
    assert ours[-1]["doomcut/verdict/speedup_estimated_low"] > 0
    assert "Estimated net speed-up" in caplog.text
    assert "Setting" not in caplog.text


@pytest.mark.parametrize("is_async", [False, True])
def test_an_abort_closes_the_environment_at_once_and_for_good(agent, eager, tmp_path, is_async):
    closed_after_turns = []

    class Sandbox(Safe):
        closed = False

        def reset(self, **row):
            assert not self.closed
            super().reset(**row)

        def _close(self):
            self.closed = True
            closed_after_turns.append(len(turns))

    class AsyncSandbox(Sandbox):
        async def _close(self):
            super()._close()

    options = job(agent, tmp_path, max_steps=2, per_device_train_batch_size=64)
    options["environment_factory"] = AsyncSandbox if is_async else Sandbox
    trainer = GRPOTrainer(**options, gate=eager)
    turns = record(trainer, "_generate_single_turn")
    batches = record_outcomes(trainer.gate)
    trainer.train()
    first, second = ([each.turns for each in outcomes if each.aborted] for outcomes in batches)
    assert closed_after_turns[: len(first)] == sorted(first) != []
    assert len(closed_after_turns) == len(first) + len(second)


def test_rows_need_no_prompt_where_the_environment_writes_it(agent, tmp_path):
    options = job(agent, tmp_path, max_steps=1)
    options["train_dataset"] = options["train_dataset"].remove_columns("prompt")
    trainer = GRPOTrainer(**options)
    trainer.train()
    assert trainer.gate.metrics()["episodes/total"] == 16


def test_nothing_is_generated_or_scored_after_an_abort(agent, eager, tmp_path, caplog):
    shown = []

    def opened(completions, environments, code, log_extra, **_):
        assert len(completions) == len(environments) == len(code)
        shown.extend(completions)
        log_extra("replies", [len(completion[::2]) for completion in completions])
        return [float(completion[-1]["content"] == "Done.") for completion in completions]

    async def first_safe_only(code, **_):
        return [0.25 if each == PUZZLES[0]["code"] else None for each in code]

    judge = AutoModelForSequenceClassification.from_pretrained(agent, num_labels=1)
    options = job(agent, tmp_path, per_device_train_batch_size=64, max_steps=1, reward_weights=[0.5, 2, 0.01])
    options["args"].log_completions = True
    options["args"].num_completions_to_print = 1
    trainer = GRPOTrainer(
        reward_funcs=[opened, first_safe_only, judge], **options, gate=eager, success=opened
    )
    generated = record(trainer, "_generate_single_turn")
    closed = record_outcomes(trainer.gate)
    trainer.train()

    [outcomes] = closed
    table = trainer._logs
    aborted = np.array([outcome.aborted for outcome in outcomes])
    assert 8 < aborted.sum() == 64 - len(shown)
    rows_by_turn = [sum(outcome.turns > turn for outcome in outcomes) for turn in range(7)]
    assert [len(given[0]) for given, _ in generated] == rows_by_turn
    assert trainer.state.log_history[0]["completions/mean_length"] * 64 == sum(o.tokens for o in outcomes)
    assert np.mean([each.turns for each in outcomes if each.aborted]) < 5
    assert list(table["extra"]["replies"]) == [None if each.aborted else each.turns for each in outcomes]
    by_function = np.array(list(table["rewards"].values())).T
    assert np.isnan(by_function[aborted]).all()
    totals = np.nansum(by_function[~aborted] * [0.5, 2, 0.01, 1], axis=1)
    assert [each.reward for each in outcomes if not each.aborted] == pytest.approx(totals, abs=1e-4)
    assert [each.success for each in outcomes if not each.aborted] == (by_function[~aborted, 0] == 1).tolist()
    [dump] = (tmp_path / "completions").iterdir()
    assert pd.read_parquet(dump)["doomcut_aborted"].tolist() == aborted.tolist()
    logged = trainer.state.log_history[0]
    audits = [each for each in outcomes if each.weight > 1]
    per_abort = np.average([each.reward for each in audits], weights=[each.weight - 1 for each in audits])
    assert logged["reward"] == pytest.approx((totals.sum() + aborted.sum() * per_abort) / 64, abs=1e-4)
    assert "returned None" not in caplog.text


def test_logged_rewards_count_each_abort_as_the_audits_did():
    flag = {"flag_turn": 1, "audit_probability": 0.25, "predicted_reward": 0.1}

    def figures(rewards, audits):
        outcomes = []
        for row, total in enumerate(total_rewards(np.array(rewards), torch.ones(2))):
            if math.isnan(total):
                outcomes.append(Outcome("task", 1, None, None, aborted=True, **flag))
            else:
                outcomes.append(Outcome("task", 2, total, False, **(flag if row in audits else {})))
        return estimate_reward_figures(np.array(rewards), outcomes, names="ab", group_size=3)

    # The function b is for the first group alone, so the second group's abort is not in its mean.
    aborted = [np.nan, np.nan]
    found = figures([[1, 0.5], [0.2, 0.2], aborted, [1, np.nan], [1, np.nan], aborted], audits=[1])
    assert found["rewards/a/mean"] == pytest.approx((3 * 1 + 3 * 0.2) / 6)
    assert found["rewards/b/mean"] == pytest.approx((0.5 + 2 * 0.2) / 3)
    assert found["reward"] == pytest.approx((1.5 + 2 * 1 + 3 * 0.4) / 6)

    without_audits = figures([[1, 0.5], [1, 0.5], aborted], audits=[])
    assert without_audits["reward"] == pytest.approx((2 * 1.5 + 0.1) / 3)
    assert math.isnan(without_audits["rewards/a/mean"])
    assert figures([[1, 0.5], [1, 0.5], [0, 0]], audits=[2]) == {}


def test_rows_without_advantages_do_not_pull_trls_figures_to_zero(agent, tmp_path):
    class Unrewarded(Safe):
        def get_reward(self):
            return 0.0

    def one_group_differs(completions, **_):
        return [float(row == 0) for row in range(len(completions))]

    # TRL sorts the rows by length, so 7 of these 8 batches have nothing to learn from.
    options = job(agent, tmp_path, max_steps=1, per_device_train_batch_size=4, gradient_accumulation_steps=8)
    options["environment_factory"] = Unrewarded
    trainer = GRPOTrainer(reward_funcs=one_group_differs, **options, success="one_group_differs")
    two_ranks.serve_like_vllm(trainer)
    passes = record(trainer, "_get_per_token_logps_and_entropies")
    trainer.train()
    logged, batch, (_, entropies, _) = (
        trainer.state.log_history[0],
        trainer._buffered_inputs[-1],
        passes[-1][1],
    )
    assert logged["entropy"] == pytest.approx(
        entropies[batch["advantages"][:, : entropies.size(1)] != 0].mean().item()
    )
    assert logged["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)


def test_skipped_tokens_leave_the_loss_finite_over_several_iterations(agent, tmp_path):
    def one_group_differs(completions, **_):
        return [float(row == 0) for row in range(len(completions))]

    # At this temperature, a tool's result has log-probabilities far under -88, where exp(-x) overflows.
    options = job(agent, tmp_path, num_iterations=2, temperature=0.02, max_steps=2)
    gate = {"baseline": "group", "success_at": 1}
    trainer = GRPOTrainer(reward_funcs=one_group_differs, **options, gate=gate)
    losses = record(trainer, "_compute_loss")
    trainer.train()
    assert [loss.isfinite().item() for _, loss in losses] == [True, True]
    assert all(math.isfinite(point["grad_norm"]) for point in trainer.state.log_history[:-1])


def test_a_reward_just_at_the_threshold_is_a_success():
    assert total_rewards(np.float32([[0.7, 0], [np.nan] * 2]).astype(float), torch.ones(2))[0] >= 0.7


class Enumerated:
    """A policy with two calls to choose from, twice. Every group of two goes through TRL's loop and loss."""

    warm = False

    def __init__(self, folder, **changes):
        tokenizer = tool_tokenizer([call(1), call(2)])
        self.calls = tokenizer.convert_tokens_to_ids([call(1), call(2)])
        self.rewards = dict(zip(itertools.product(self.calls, repeat=2), (1.0, 0.4, 0.0, 0.2), strict=True))
        self.model, reference = (tool_model(tokenizer, seed=seed, num_hidden_layers=1) for seed in (0, 1))
        bias = torch.full([len(tokenizer)], -1e4).index_fill(0, torch.tensor(self.calls), 0)
        reference.save_pretrained(folder)
        self.model.config.name_or_path = str(folder)

        def reward(completion_ids, **_):
            return [self.rewards[ids[0], ids[-1]] for ids in completion_ids]

        def dial(number: int) -> str:
            """Turn the safe's dial.

            Args:
                number: The next number of the code.
            """
            return "Click." if number == 1 else "The dial is stuck."

        options = {
            "per_device_train_batch_size": 2,
            "max_completion_length": 32,
            "max_tool_calling_iterations": 1,
        }
        self.trainer = trainer = GRPOTrainer(
            *(self.model, reward, arguments(folder, **options | changes), Dataset.from_list(PUZZLES)),
            processing_class=tokenizer,
            tools=[dial],
            gate=doomcut.Gate(
                recall=0.5, guarantee="expected", skip_below=0, choose_tasks=False, spawn=inline
            ),
        )
        for model in filter(None, (self.model, trainer.ref_model)):
            model.lm_head.bias = torch.nn.Parameter(bias, requires_grad=False)
        trainer.current_gradient_accumulation_steps = 1
        self.model.train()
        self.task = name_task(PUZZLES[0], PUZZLES[0]["prompt"])
        self.play(list(self.rewards) * 32)
        self.warm = True
        trainer.gate.close_batch = lambda batch, _: trainer.gate.cancel_batch(batch)  # it learns no more
        self.closed = record_outcomes(trainer.gate)
        # Each visit is chosen for its draws, which a gate would replace once it had seen that visit.
        open_batch = trainer.gate.open_batch
        trainer.gate.open_batch = lambda *sizes: replace(open_batch(*sizes), earlier_visit=None)

    def play(self, episodes, aborted_above=None):
        """`aborted_above` has the chance of going on of each episode that is to be aborted, or else None."""
        aborted_above = aborted_above or [None] * len(episodes)
        going_on = [each for each, chance in zip(episodes, aborted_above, strict=True) if chance is None]
        turns = iter([[each[0] for each in episodes], [each[1] for each in going_on]])

        def generate(prompt_ids, *_, **__):
            replies = next(turns)
            assert len(replies) == len(prompt_ids)
            return [[reply] for reply in replies], [[-0.6] for _ in replies], None

        if self.warm:
            unused = itertools.count(1000)  # a visit that came twice in a batch would get fresh draws
            visits = [self.visit_for(aborted_above[at : at + 2], unused) for at in range(0, len(episodes), 2)]
            self.trainer.gate.take_visits = lambda _: [visits.pop(0)]
        self.trainer._generate_single_turn = generate
        return self.trainer._generate_and_score_completions([dict(PUZZLES[0]) for _ in episodes])

    def visit_for(self, aborted_above, visits):
        """Search for a group whose random draws abort just the episodes that are to be aborted."""
        settings = self.trainer.gate.settings

        def suits(visit, sample):
            draw = audit_draw(settings.seed, self.task, visit, sample)
            chance = aborted_above[sample]
            return draw < settings.audit_probability if chance is None else draw >= chance

        return next(visit for visit in visits if suits(visit, 0) and suits(visit, 1))

    def chances(self):
        """Of each episode, with their gradients."""
        batch = self.play(list(self.rewards))
        logprobs = toy.logprobs(self.model, torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1))
        return (logprobs[:, batch["prompt_ids"].size(1) :] * batch["tool_mask"]).sum(1).exp()

    def expected_gradient(self):
        chances = self.chances().tolist()
        audits = [outcome.audit_probability or 1 for outcome in self.closed[-1]]
        self.least_chance = min(audits)
        cases = []
        for episode, chance, audit in zip(self.rewards, chances, audits, strict=True):
            cases.append((episode, None, chance * audit))
            if audit < 1:
                cases.append((episode, audit, chance * (1 - audit)))
        total = 0
        for pair in itertools.product(cases, repeat=2):
            episodes, aborted_above, odds = zip(*pair, strict=True)
            loss = self.trainer.compute_loss(self.model, self.play(episodes, aborted_above))
            assert [each.aborted for each in self.closed[-1]] == [each is not None for each in aborted_above]
            total -= math.prod(odds) * toy.gradient(self.model, loss)
        scale = self.trainer.gate.scale()
        return total * scale.tokens * scale.group_std

    def true_gradient(self):
        return toy.gradient(self.model, self.chances() @ torch.tensor(list(self.rewards.values())))


def test_the_mean_gradient_of_the_loss_is_that_of_the_mean_reward(tmp_path):
    problem = Enumerated(tmp_path)
    assert toy.error(problem.expected_gradient(), problem.true_gradient()) < 1e-3
    assert problem.least_chance < 0.8


def test_so_it_is_with_a_kl_term_and_the_correction_for_vllm(tmp_path, monkeypatch):
    problem = Enumerated(tmp_path, beta=20.0, vllm_importance_sampling_mode="token_truncate")
    trainer = problem.trainer
    compute_loss = trainer.compute_loss
    open_batch = trainer.gate.open_batch

    def under_vllm(model, inputs):
        with monkeypatch.context() as patch:
            patch.setattr(trainer, "use_vllm", True)
            return compute_loss(model, inputs)

    def without_kl_weights(model, inputs):
        return under_vllm(model, inputs | {"token_weights": torch.ones_like(inputs["token_weights"])})

    def open_without_aborts(episodes):
        batch = open_batch(episodes)
        batch.allowance.most_aborts = 0
        return batch

    trainer.compute_loss = without_kl_weights
    unweighted = problem.expected_gradient()
    trainer.compute_loss = under_vllm
    gated = problem.expected_gradient()
    trainer.gate.open_batch = open_without_aborts
    whole = problem.expected_gradient()
    assert problem.least_chance == 1
    assert toy.error(gated, whole) < 1e-3
    assert toy.error(unweighted, whole) > 0.01


def test_evaluation_is_not_gated_and_a_resume_keeps_the_gate(agent, eager, tmp_path):
    options = {"gradient_accumulation_steps": 2, "steps_per_generation": 4, "num_iterations": 2, "beta": 0.1}
    options |= {"per_device_train_batch_size": 8, "save_strategy": "steps", "save_steps": 4}
    first = GRPOTrainer(
        **job(agent, tmp_path, max_steps=4, eval_strategy="steps", eval_steps=4, **options),
        eval_dataset=Dataset.from_list(PUZZLES),
        gate=eager,
    )
    first.train()
    before = first.gate.metrics()
    assert before["episodes/total"] == 128 + 32
    assert before["episodes/aborted"] > doomcut.Gate.load(eager).metrics()["episodes/aborted"]
    batches = record(first, "_generate")
    assert "eval_reward" in first.evaluate()
    assert first.gate.metrics() == before
    unanswered = [len(each) for _, made in batches for each in made[3] if each[-1].get("tool_calls")]
    assert min(unanswered) == 13  # the turn cap; a reply with two calls adds a message

    gate = doomcut.Gate(recall=0.7, guarantee="expected")
    resumed = GRPOTrainer(**job(agent, tmp_path, max_steps=8, **options), gate=gate)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.gate is gate
    assert gate.metrics()["episodes/total"] == 128 + 64
    assert gate.metrics()["episodes/aborted"] > before["episodes/aborted"]
    with pytest.raises(ValueError, match=r"the recall is 0\.9, but was 0\.7"):
        other = GRPOTrainer(**job(agent, tmp_path, max_steps=9, **options), gate={"guarantee": "expected"})
        other.train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("stored", "warning"),
    [("online", None), ("frozen", "only one is frozen"), (None, "was not saved with doomcut")],
)
def test_a_resume_from_what_a_release_or_plain_trl_saved(agent, tmp_path, caplog, stored, warning):
    gates = REPOSITORY / "tests" / "stored" / "ac65938" / "gates"
    trl.GRPOTrainer(**job(agent, tmp_path, max_steps=1, save_strategy="steps", save_steps=1)).train()
    if stored:
        shutil.copytree(gates / stored, tmp_path / "checkpoint-1" / "doomcut")
    online = doomcut.Gate.load(gates / "online")
    trainer = GRPOTrainer(**job(agent, tmp_path, max_steps=2), gate=online.settings.model_dump())
    trainer.train(resume_from_checkpoint=True)
    if warning:
        assert warning in caplog.text
        assert trainer.gate.metrics()["episodes/total"] == 16
    else:
        assert trainer.gate.metrics()["episodes/total"] == online.metrics()["episodes/total"] + 16


@pytest.fixture(scope="module")
def seen_by_two_ranks(agent, eager, tiny_model, tmp_path_factory):
    return two_ranks.launch("own_loop", tmp_path_factory.mktemp("ranks"), agent, eager, tiny_model)


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["transformers", "colocate"])
def test_two_ranks_under_fsdp_generate_in_step(seen_by_two_ranks, eager, generator):
    first, second = (rank["sharded"][generator] for rank in seen_by_two_ranks)
    assert first["aborted"] > doomcut.Gate.load(eager).metrics()["episodes/aborted"]
    rows = np.array([first["rows"], second["rows"]])  # which needs as many calls on each rank
    assert (rows == 0).any()  # a rank whose episodes had ended kept the other company
    assert rows.any(axis=0).all()  # and never for longer than it had to
    assert math.isfinite(first["log"]["loss"])
    if generator == "colocate":  # the engine had the weights again after each sleep
        assert first["log"]["doomcut/sampler/logprob_gap"] < 1e-3


@pytest.mark.slow
def test_the_collector_gets_whole_weights_under_fsdp(seen_by_two_ranks):
    assert seen_by_two_ranks[0]["sharded"]["collector"]["doomcut/sampler/logprob_gap"] < 1e-3


@pytest.mark.parametrize(
    ("zero_stage", "vllm", "needed"),
    [
        (3, {}, True),
        (2, {}, False),
        (3, {"vllm_mode": "colocate", "vllm_enable_sleep_mode": True}, True),
        (3, {"vllm_mode": "colocate"}, False),
        # In these two, TRL keeps the ranks together itself.
        (3, {"vllm_mode": "colocate", "vllm_enable_sleep_mode": True, "vllm_tensor_parallel_size": 2}, False),
        (3, {"vllm_mode": "server"}, False),
    ],
)
def test_under_deepspeed_ranks_wait_only_where_a_turn_gathers_weights(tmp_path, zero_stage, vllm, needed):
    args = arguments(tmp_path, **vllm)
    state = SimpleNamespace(deepspeed_plugin=SimpleNamespace(zero_stage=zero_stage))
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(num_processes=2, state=state),
        model=torch.nn.Linear(1, 1),
        args=args,
        is_fsdp_enabled=False,
        use_vllm=bool(vllm),
        vllm_mode=args.vllm_mode,
    )
    assert needs_lockstep(trainer) == needed


@pytest.mark.slow
def test_two_ranks_share_one_gate_with_transformers_and_with_a_vllm_server(seen_by_two_ranks, eager):
    first, second = seen_by_two_ranks
    assert first["weights"] == second["weights"]
    steps = [[Outcome(**each) for each in step] for step in first["outcomes"]]
    # Groups of 4 with 10 rows on each rank: the middle group spans them.
    for step, ours, theirs in zip(steps, first["first_advantages"], second["first_advantages"], strict=True):
        whole = [row[0] for at in range(0, 20, 4) for row in doomcut.advantages(step[at : at + 4])]
        assert two_ranks.direction(ours + theirs) == pytest.approx(two_ranks.direction(whole), abs=1e-5)
    aborted = np.array([[each.aborted for each in step] for step in steps])
    assert aborted.reshape(2, 3, 2, 10).any(axis=(1, 3)).all()  # with each generator, on each rank
    before = doomcut.Gate.load(eager).metrics()
    added = [first["metrics"][key] - before[key] for key in ("episodes/total", "episodes/aborted")]
    assert added == [120, aborted.sum()]
    assert first["log"]["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-3)
    assert first["log"]["doomcut/sampler/logprob_gap"] == second["log"]["doomcut/sampler/logprob_gap"] < 1e-3


def test_a_batch_keeps_to_its_budget_of_aborts(agent, tmp_path, eager):
    state = doomcut.Gate.load(eager).snapshot()
    state.budget.guarantee = "anytime"
    gate = doomcut.Gate.load(state, log_all=True)
    closed = record_outcomes(gate)
    trainer = GRPOTrainer(**job(agent, tmp_path, per_device_train_batch_size=64, max_steps=5), gate=gate)
    trainer.train()
    allowed = [point["doomcut/gate/aborts_allowed"] for point in trainer.state.log_history[:-1]]
    aborted = [sum(outcome.aborted for outcome in outcomes) for outcomes in closed]
    assert sum(aborted) > 0 and min(allowed) < 32  # the budget is spent, and is what limits the aborts
    assert all(made <= most for made, most in zip(aborted, allowed, strict=True))


def test_a_frozen_gate_and_a_few_shot_prompt(agent, tmp_path):
    def log(number):
        answer, turns = ("Click.", 3) if number % 2 else ("The dial is stuck.", 6)
        turn = [{"role": "assistant", "content": "dial"}, {"role": "tool", "content": answer}]
        return {"task": str(number), "reward": number % 2, "messages": PUZZLES[0]["prompt"] + turn * turns}

    options = job(agent, tmp_path, max_steps=1)
    shot = [{"role": "user", "content": ""}, {"role": "assistant", "content": "Done."}]
    options["train_dataset"] = Dataset.from_list(
        [row | {"prompt": shot + row["prompt"]} for row in PUZZLES * 2]
    )
    trainer = GRPOTrainer(**options, gate=doomcut.Gate.fit(map(log, range(200))))
    closed = record_outcomes(trainer.gate)
    trainer.train()
    assert any(outcome.aborted for outcome in closed[0])
    assert [each.turns for each in closed[0]] == [len(each[::2]) for each in trainer._logs["completion"]]
    with pytest.raises(ValueError, match="audit_probability above 0"):
        GRPOTrainer(**options, gate=doomcut.Gate.fit(map(log, range(200)), audit_probability=0))
    with pytest.raises(ValueError, match="a trainer cannot use aim"):
        GRPOTrainer(**options, gate={"aim": "collection"})


def test_an_episode_with_no_room_for_a_reply_is_not_aborted(agent, eager, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(agent)
    turn = (
        2
        + len(tokenizer.encode("\n<|im_start|>user\n<tool_response>\nClick.\n</tool_response><|im_end|>\n"))
        + 2
    )
    for length in (turn - 1, turn):
        trainer = GRPOTrainer(**job(agent, tmp_path, max_steps=1, max_completion_length=length), gate=eager)
        closed = record_outcomes(trainer.gate)
        trainer.train()
        assert {(each.turns, each.aborted) for each in closed[0]} == {(1, False)}


def test_a_reward_function_that_raises_costs_the_gate_nothing(agent, eager, tmp_path):
    gate = doomcut.Gate.load(eager)
    options = job(agent, tmp_path, per_device_train_batch_size=64)  # enough to be sure of an abort
    trainer = GRPOTrainer(reward_funcs=lambda **_: [1.0] * 64, **options, gate=gate, success="Safe")
    opened = record(gate, "open_batch")
    with pytest.raises(ValueError, match="not shown those that were aborted"):
        trainer.train()
    assert gate.metrics()["episodes/total"] == 128
    [(_, batch)] = opened
    with pytest.raises(ValueError, match="closed or cancelled"):
        gate.close_batch(batch, [])


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": "grpo", "beta": 0.1, "importance_sampling_level": "sequence"},
        {"loss_type": "vespo", "off_policy_mask_threshold": 0.5, "pad_to_multiple_of": 16},
        {"loss_type": "sapo", "entropy_coef": 0.1, "top_entropy_quantile": 0.5},
    ],
)
def test_biased_losses_run_and_are_named_once(agent, eager, tmp_path, caplog, options):
    trainer = GRPOTrainer(**job(agent, tmp_path, max_steps=1, **options), gate=eager)
    trainer.train()
    assert trainer.state.log_history[0]["grad_norm"] > 0
    for name in options.keys() - {"beta", "entropy_coef", "pad_to_multiple_of"}:
        assert caplog.text.count(f"{name}={options[name]!r} biases") == 1


def test_settings_that_bias_are_set(agent, tmp_path, caplog):
    options = {"mask_truncated_completions": True, "multi_objective_aggregation": "normalize_then_sum"}
    trainer = GRPOTrainer(**job(agent, tmp_path, **options))
    expected = {"mask_truncated_completions": False, "multi_objective_aggregation": "sum_then_normalize"}
    assert caplog.text.count("Setting") == len(expected)
    for name, value in expected.items():
        assert getattr(trainer, name) == getattr(trainer.args, name) == value
        assert caplog.text.count(f"Setting {name}=") == 1


def test_without_tools_it_says_so_once_and_changes_nothing(agent, tmp_path, caplog):
    options = job(agent, tmp_path, max_steps=2, max_completion_length=4) | {"environment_factory": None}
    trainer = GRPOTrainer(reward_funcs=lambda completions, **_: [1.0] * len(completions), **options)
    trainer.train()
    assert caplog.text.count("has no tools") == 1
    assert (trainer.loss_type, trainer.gate.metrics()["episodes/total"]) == ("dapo", 0)


def test_a_gate_that_sees_no_success_says_so(agent, tmp_path, caplog):
    options = job(
        agent, tmp_path, per_device_train_batch_size=100, max_steps=2, max_tool_calling_iterations=0
    )
    GRPOTrainer(**options, gate={"success_at": 1.5}).train()
    assert caplog.text.count("reached 1.5") == 1


def test_tasks_are_named_by_their_column_or_by_all_that_they_begin_with():
    prompt, other = PUZZLES[0]["prompt"], PUZZLES[1]["prompt"]
    assert name_task({"task": 7, "code": [1]}, prompt, by_column=True) == "7"
    rows = [({"code": [1]}, prompt), ({"code": [2]}, prompt), ({"code": [1]}, other), ({"code": [1]}, prompt)]
    names = [name_task(*row) for row in rows]
    assert len(set(names)) == 3
    assert names[0] == names[3]


@pytest.mark.parametrize("column", [["math", "math", "code"], ["a", "b", "c"]])
def test_a_category_in_the_column_task_does_not_join_its_prompts(agent, tmp_path, column):
    rows = [row | {"task": task} for row, task in zip(PUZZLES, column, strict=True)]
    options = job(agent, tmp_path, max_steps=1, per_device_train_batch_size=12, num_generations=2)
    trainer = GRPOTrainer(**options | {"train_dataset": Dataset.from_list(rows * 2)})
    closed = record_outcomes(trainer.gate)
    trainer.train()
    tasks = {outcome.task for outcome in closed[0]}
    assert len(tasks) == 3
    assert (tasks == set(column)) == (column[0] == "a")


def test_the_column_task_is_trusted_only_where_it_can_be_checked():
    rows = Dataset.from_dict({"task": ["math", "math", "code"], "prompt": ["1", "2", "3"]})
    assert not column_names_tasks(rows)
    assert column_names_tasks(rows.select([1, 2]))
    assert not column_names_tasks(rows.select([1, 2]).to_iterable_dataset())
    assert not column_names_tasks(None)


def tidy(completions, **_):
    return [1.0] * len(completions)


@pytest.mark.parametrize(
    "given",
    [{"success": "Safe"}, {"gate": {"success": "Safe"}}, {"gate": {"success_at": 2}}],
    ids=["argument", "setting", "threshold"],
)
def test_a_bonus_for_the_format_makes_no_success(agent, tmp_path, given):
    trainer = GRPOTrainer(reward_funcs=tidy, **job(agent, tmp_path, max_steps=1), **given)
    closed = record_outcomes(trainer.gate)
    trainer.train()
    assert {(each.reward, each.success) for each in closed[0]} == {(1, False), (2, True)}


def test_summed_rewards_are_refused_until_a_success_is_defined(agent, tmp_path):
    options = job(agent, tmp_path, max_steps=1, per_device_train_batch_size=4)
    with pytest.raises(ValueError, match=r"parts 'tidy', 'Safe'.*Set success to"):
        GRPOTrainer(reward_funcs=tidy, **options).train()
    for wrong in ("correct", 0.5, [tidy, "correct"]):
        with pytest.raises(ValueError, match=r"one of the reward functions \['tidy', 'Safe'\]"):
            GRPOTrainer(reward_funcs=tidy, **options, success=wrong)
    GRPOTrainer(reward_funcs=tidy, **options, gate={"mode": "off"}).train()


@pytest.mark.parametrize(
    ("names", "weights", "success", "rows", "expected"),
    [
        # Each kind of task has its own function, and the last row was aborted.
        (["math", "code"], [1, 1], None, [[1, None], [None, 0], [None, None]], [True, False, None]),
        (["math", "code", "tidy"], [1, 1, 1], ["math", "code"], [[0, None, 1], [None, 1, 0]], [False, True]),
        (["math", "length"], [1, 0], None, [[1, 70], [0, 90]], [True, False]),
        (["success", "tidy"], [0.5, 1], None, [[1, 0], [0, 1]], [True, False]),
        (["math", "tidy"], [0, 1], "math", [[1, 0], [None, 1]], [True, False]),
    ],
)
def test_success_comes_from_the_one_function_that_can_say(names, weights, success, rows, expected):
    trainer = SimpleNamespace(reward_funcs=[], reward_func_names=names, reward_weights=torch.tensor(weights))
    rule = success_rule(success, trainer, doomcut.Gate())
    assert judge_successes(rule, np.array(rows, float), trainer) == expected


def test_an_environment_that_owns_the_tasks(agent, eager, tmp_path):
    class Drawn(Safe):
        def reset(self, **_):
            super().reset(**(row := random.choice(PUZZLES)))
            return row["prompt"][0]["content"]

    options = job(agent, tmp_path, max_steps=1) | {"train_dataset": None, "environment_factory": Drawn}
    trainer = GRPOTrainer(**options, gate=eager)
    closed = record_outcomes(trainer.gate)
    trainer.train()
    assert len({outcome.task for outcome in closed[0]}) == len(PUZZLES)


def test_a_subclass_may_pass_the_gate_and_override_trl_s_methods(agent, eager, tmp_path):
    dimensions = []

    class Mine(GRPOTrainer):
        def __init__(self, **options):
            super().__init__(gate=eager, **options)

        def _compute_loss(self, model, inputs):
            dimensions.append(inputs["advantages"].dim())
            return super()._compute_loss(model, inputs)

    trainer = Mine(**job(agent, tmp_path, max_steps=1))
    trainer.train()
    assert type(trainer) is Mine
    assert isinstance(trainer, trl.GRPOTrainer)
    assert dimensions == [2]
    assert not hasattr(trainer, "collector")


def test_mistakes_are_named(agent, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="gate= or doomcut="):
        GRPOTrainer(**job(agent, tmp_path), gate={}, doomcut="quickstart")
    with pytest.raises(TypeError, match="must be a Gate"):
        GRPOTrainer(**job(agent, tmp_path), gate=0.9)
    with pytest.raises(ValueError, match="TRL needs max_completion_length"):
        GRPOTrainer(**job(agent, tmp_path, max_completion_length=None))
    monkeypatch.setattr(trl.GRPOTrainer, "_get_tool_suffix_ids", lambda self, row, tool_messages: [])
    with pytest.raises(RuntimeError, match=r"GRPOTrainer\._get_tool_suffix_ids has changed"):
        GRPOTrainer(**job(agent, tmp_path))
