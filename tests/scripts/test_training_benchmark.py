"""The benchmarks of training and of hidden states run, at a toy size, and their statistics are right."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import small_policy
from benchmarks.hidden_states import compare
from benchmarks.rl import store
from benchmarks.rl.arms import CONTROLS, PLAIN, PPO, TRIED, WATCHED
from benchmarks.rl.comparison import TUNING_SEED, Comparison
from benchmarks.rl.job import JOBS, config_of, goals_of
from benchmarks.rl.results import Trained, cost_range, cost_to_reach, rewards_at_equal_time, rewards_sheet
from benchmarks.rl.run import Point, Result, Run, train
from benchmarks.shopper import Shopper, skimming
from benchmarks.states.auc import auc, ordered_pairs
from benchmarks.states.reading import States, read_states
from doomcut.rollout import Collector, load_config, read_episodes
from doomcut.rollout.engines.hf.engine import load_model
from doomcut.rollout.gating.dataset import dataset_of
from doomcut.rollout.gating.examples import examples_of
from support import REPOSITORY
from support.commands import benchmark
from support.envs import cue_config
from support.gates import turn
from support.models import tiny_llama
from support.shop import write_shop

SHORT = ("limits.turns=2", "limits.reply_tokens=4")


@pytest.fixture(autouse=True)
def torch_keeps_its_settings():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    torch.set_flush_denormal(False)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    write_shop(folder)
    return folder


@pytest.mark.slow
def test_a_policy_is_cloned_and_every_arm_trains_it(shop, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.rl.job.CLONING_STEPS", 2)
    sizes = (*SHORT, "--goals=2", "--seeds=1", "--tokens=1", "--prompts=1", "--validations=2")
    arms = ("--arms=controls", "--arms=overhead", "--arms=ppo", "--ppo", REPOSITORY / "examples" / "ppo.py")
    command = ("training", "--job=webshop", "--shop", shop, "--out", tmp_path, *sizes, *arms)
    command += ("--processes=1", "--rate-factor=0.1", "--batch-factor=0.25")
    benchmark(*command)
    tables = (tmp_path / "tables.md").read_text()
    stored = set(tmp_path.glob("runs/*"))
    assert all(f"| {name} | rate" in tables for name in (*CONTROLS, *WATCHED, *PPO))
    assert "| plain GRPO | rate 2e-05, batch 16" in tables
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")
    benchmark(*command)
    assert set(tmp_path.glob("runs/*")) == stored
    assert (tmp_path / "tables.md").read_text() == tables


@pytest.mark.slow
def test_a_run_ends_at_its_budget_and_its_seed_repeats_it(tmp_path):
    small_policy.main(tmp_path / "policy", steps=2, width=32, layers=3)
    settings = ("runtime=local", *SHORT)
    run = Run(policy=str(tmp_path / "policy"), settings=settings, episodes=8, goals=2, prompts=1, tokens=1000)
    first, again = train(run), train(run)
    assert 1000 <= sum(first.tokens.values()) < 3000
    assert first.steps > 1
    assert (first.steps, first.tokens["generated"]) == (again.steps, again.tokens["generated"])
    assert [point.seconds for point in first.points] == sorted(point.seconds for point in first.points)


def test_the_shopper_opens_results_in_order_and_earns_the_whole_reward(shop):
    suite = Shopper(data_dir=str(shop), prompt="plain")
    env = suite.make()
    demonstrations = suite.demonstrations()
    for _ in range(10):
        task, actions = next(demonstrations)
        env.reset(options={"task": task})
        steps = [env.step(action) for action in actions]
        assert not any(info["rejected"] for *_, info in steps)
        assert steps[-1][1:3] == (1, True)
        results = steps[0][0]
        codes = re.findall(r"B0\w+", results)
        opened = re.findall(r"B0\w+", " ".join(actions))
        assert opened == codes[: len(opened)]
        assert skimming().normalize_str(results).split(" [SEP] ") == ["", "Next >", *codes]


def test_no_two_goals_of_the_shop_ask_for_one_product(shop):
    job = JOBS["webshop"]
    config = config_of("unused", *job.settings_with(["env.split=all"], shop), source=job.source)
    goals = goals_of(config, 100)
    assert len(set(map(config.env.unit_of, goals))) == len(goals) < len(config.env.task_names())


def test_stored_results_are_keyed_by_code_policy_and_settings(tiny_model, tmp_path, monkeypatch):
    tiny_llama(seed=1).save_pretrained(tmp_path / "other")
    base = Run(policy=tiny_model)
    changes = {"policy": str(tmp_path / "other"), "rate": 1, "seed": 1, "settings": ("limits.turns=3",)}
    with store.Store(tmp_path, 1) as first:
        runs = [base, *(base.model_copy(update={name: value}) for name, value in changes.items())]
        paths = set(map(first.path, runs))
        assert len(paths) == 5
    with store.Store(tmp_path, 1) as same:
        assert same.path(base) == first.path(base)
    read = Path.read_text
    monkeypatch.setattr(
        Path, "read_text", lambda path, **how: read(path, **how) + "#" * (path.name == "outcome.py")
    )
    with store.Store(tmp_path, 1) as edited:
        assert edited.path(base) not in paths


def test_every_arm_of_every_job_has_had_as_many_trials():
    assert set(TRIED) == set(JOBS)
    for arms in TRIED.values():
        assert set(arms) == set(CONTROLS)
        assert len({len(set(tried)) for tried in arms.values()}) == 1


def test_tuning_takes_the_best_trial_and_keeps_off_the_measured_seeds():
    class FasterIsBetter:
        processes = 1
        seeds = set()  # noqa: RUF012

        def result(self, name, run):
            self.seeds.add(run.seed)
            return Result(points=[Point(reward=run.rate)])

    comparison = Comparison("deep", Run(policy="unused"), FasterIsBetter())
    trained = comparison.train([PLAIN], seeds=2, tune=True)[PLAIN]
    assert trained.run.rate == max(knobs.rate for knobs in TRIED["deep"][PLAIN])
    assert FasterIsBetter.seeds == {TUNING_SEED, 0, 1}


def test_the_cost_of_reaching_the_plain_reward_is_interpolated():
    plain, ours = np.array([[[0, 0, 0.4], [100, 10, 0.5]]]), np.array([[[0, 0, 0.4], [60, 10, 0.6]]])
    assert cost_to_reach(ours, plain).tolist() == pytest.approx([0.3, 0.5])
    assert np.isinf(cost_to_reach(plain, ours)).all()

    low, high = cost_range(np.vstack([ours, ours * [1, 1, 0.8]]), np.vstack([plain, plain]))
    assert low.tolist() == pytest.approx([0.3, 0.5]) and np.isinf(high).all()


def results(spent, rewards):
    return [Result(points=[Point(generated=spent, seconds=spent, reward=reward)]) for reward in rewards]


def test_arms_are_compared_on_the_same_seeds():
    run, starts = Run(policy="unused"), results(0, [0.1, 0.5])
    plain, ours = (Trained(run, starts, results(100, finals)) for finals in ([0.2, 0.6], [0.3, 0.9]))
    first, second = rewards_sheet("A job", {"plain": plain, "ours": ours}, "ours").rows
    assert first[2:] == ["0.200 0.600", "100", "0.400", "+0.200 ± 0.100", "100%", "100%"]
    assert second[2:] == ["0.300 0.900", "100", "0.600", "", "33% (25% to 50%)", "33% (25% to 50%)"]


def test_an_arm_that_took_longer_gets_no_credit_for_its_extra_time():
    run, starts = Run(policy="unused"), results(0, [0.2])
    arms = {
        "fast": Trained(run, starts, results(100, [0.4])),
        "slow": Trained(run, starts, results(200, [0.5])),
    }
    assert rewards_at_equal_time(arms) == {"fast": pytest.approx([0.4]), "slow": pytest.approx([0.35])}


def test_knowing_the_task_or_the_turn_earns_no_auc():
    task = np.repeat([0, 1], 8)
    turns = np.tile(np.repeat([1, 2], 4), 2)
    failed = np.array([1, 0, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 1, 0], bool)
    labels = {"failed": failed, "task": task, "turn": turns}
    assert auc(ordered_pairs(task + turns, **labels)) == 0.5
    assert auc(ordered_pairs(failed - 5.0 * task, **labels)) == 1


def test_the_state_after_a_reply_is_the_one_that_the_tap_reads(tiny_model):
    config = load_config("small-policy", [f"model.name={tiny_model}", "runtime=local", "probes.layers=[1,2]"])
    with Collector(load_config(config, ["limits.turns=3", "limits.reply_tokens=4"])) as collector:
        [group] = collector.groups(goals_of(config, 1), 2)
    rows = dataset_of([episode.example() for episode in group.episodes]).rows
    states = read_states(load_model(tiny_model), group.episodes, rows, layers=(1, 2))
    assert states.after_reply == pytest.approx(np.array([rows.activations[1], rows.activations[2]]), abs=1e-3)
    assert not np.allclose(states.after_reply, states.after_observation, atol=1e-3)


@pytest.mark.slow
def test_the_hidden_states_of_a_config_s_own_model_are_compared(tiny_model, tmp_path):
    (tmp_path / "cue.yaml").write_text(json.dumps(cue_config(tiny_model)))
    options = ("--config", tmp_path / "cue.yaml", "--goals=6", "--episodes=90", "--out", tmp_path / "out")
    shown = benchmark("hidden-states", *options, "limits.reply_tokens=2")
    assert "Hidden states on cue" in shown
    episodes = list(read_episodes(tmp_path / "out" / "cue"))
    assert (len(episodes), len({episode.spec.task for episode in episodes})) == (90, 6)


def test_a_state_that_tells_the_outcome_shows_only_in_the_variants_that_read_it():
    rng = np.random.default_rng(0)
    wins = rng.random(450) < 0.5
    logs = [{"task": index % 5, "reward": int(won), "messages": turn() * 3} for index, won in enumerate(wins)]
    data = dataset_of(examples_of(logs, success_at=1))
    noise = rng.normal(size=(1, len(data.rows), 4))
    states = States(after_reply=noise, after_observation=noise + 3 * wins[data.rows.episode, None])
    text, tapped, *later = (float(row[-1].split()[0]) for row in compare(data, states, title="A job").rows)
    assert text == pytest.approx(0.5, abs=0.1)
    assert abs(tapped) < 0.15
    assert min(later) > 0.35
