"""The gate in TRL's real AsyncGRPOTrainer, on a CPU, with its rollout process."""

import asyncio
import itertools
import math
import multiprocessing
import queue
from collections import Counter, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import trl
from accelerate import PartialState
from datasets import Dataset
from trl.trainer.async_grpo_trainer import (
    AsyncRolloutLoop,
    RolloutGroup,
    TurnRecord,
    _chain_to_sequences,
)

import doomcut
from doomcut.rollout.gating.draws import Draws
from doomcut.rollout.gating.session import Session
from doomcut.rollout.trainers.trl import AsyncGRPOTrainer, hold_ups
from doomcut.rollout.trainers.trl.async_loop import LoopFactory
from doomcut.rollout.trainers.trl.environments import ReturningPool, release_from_rollout
from doomcut.rollout.trainers.trl.tool_episodes import name_task
from support.gates import settle
from support.tracking import wandb_points
from support.trl_async import EVENTS, OwnLoop, job, tidy
from support.trl_safes import PUZZLES, call, teach, tool_tokenizer

EAGER = {"recall": 0.7, "guarantee": "expected", "seed": 0}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return teach(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    """Returns what the environments have noted since the last call."""
    file = tmp_path_factory.mktemp("events") / "events"

    def take():
        counts = Counter(file.read_text().split())
        file.write_text("")
        return counts

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(EVENTS, str(file))
        yield take


def train_in_order(kind, agent, folder, **gate):
    """With one rollout at a time, nothing is left to the scheduler."""
    with job(agent, folder, max_concurrent_rollouts=1, max_steps=8) as (arguments, _):
        trainer = kind(**arguments, **gate)
        trainer.train()
    return trainer


@pytest.fixture(scope="module")
def plain(agent, events, tmp_path_factory):
    return train_in_order(trl.AsyncGRPOTrainer, agent, tmp_path_factory.mktemp("plain"))


def column(trainer, key):
    return [point[key] for point in trainer.state.log_history if point.get(key) is not None]


@pytest.mark.slow
def test_shadow_mode_trains_as_plain_trl(agent, plain, events, tmp_path):
    shadow = train_in_order(AsyncGRPOTrainer, agent, tmp_path, gate=EAGER | {"mode": "shadow"})
    for key in ("loss", "grad_norm", "batch/trained_tokens_per_step", "reward_trained"):
        assert column(shadow, key) == column(plain, key) != []
    assert shadow.gate.metrics()["episodes/audited"] > 10
    assert shadow.gate.metrics()["episodes/aborted"] == events()["closed"] == 0


@pytest.mark.slow
def test_it_aborts_passes_over_keeps_the_scale_and_resumes(
    agent, plain, events, tmp_path, monkeypatch, caplog
):
    import wandb

    events()
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    wandb.teardown()  # W&B reads its variables once, which may have been in an earlier test
    hopeless = PUZZLES[0] | {"code": [1, 1, 1]}
    gate = settle(doomcut.Gate(**EAGER), [name_task(hopeless, hopeless["prompt"])])
    rows = [*PUZZLES, hopeless] * 6
    saves = {"save_strategy": "steps", "save_steps": 16}
    with job(agent, tmp_path, rows, max_steps=16, report_to="wandb", **saves) as (arguments, sampler):
        trainer = AsyncGRPOTrainer(**arguments, reward_funcs=tidy, gate=gate, success="Sandbox")
        trainer.train()
    wandb.finish()

    metrics = gate.metrics()
    noted = events()
    assert sampler.updates == 17
    assert metrics["groups/passed_over"] > 5
    # A few more rollouts had ended than the gate had counted when training did.
    assert 20 < metrics["episodes/aborted"] <= noted["closed"] < metrics["episodes/aborted"] + 30
    assert noted["scored"] < metrics["episodes/total"] - metrics["episodes/aborted"] + 30
    assert 0.5 < np.median(column(trainer, "grad_norm")) / np.median(column(plain, "grad_norm")) < 2
    # A quarter of the rows can never succeed, though few of their groups run.
    assert np.mean(column(trainer, "reward")) == pytest.approx(
        0.75 * np.mean(column(plain, "reward")), abs=0.1
    )

    points = [point for point in wandb_points(tmp_path) if "train/grad_norm" in point]
    assert len(points) == 16
    for point in points:
        assert {key for key in point if "doomcut" in key} == {
            f"train/doomcut/{key}" for key in gate.verdict().metrics()
        }
    assert points[-1]["train/doomcut/verdict/tokens_saved_estimated"] > 0
    assert points[-1]["train/doomcut/verdict/speedup_estimated_low"] > 0
    assert "Estimated net speed-up" in caplog.text
    assert caplog.text.count("The gate takes over that job") == 1

    class Mine(AsyncGRPOTrainer):
        loop_cls = OwnLoop

    saved = doomcut.Gate.load(tmp_path / "checkpoint-16" / "doomcut").metrics()
    with job(agent, tmp_path, rows, max_steps=19, log_completions=True) as (arguments, sampler):
        resumed = Mine(**arguments, gate=EAGER | {"log_all": True})
        resumed.train(resume_from_checkpoint=True)
    assert column(resumed, "doomcut/episodes/total")[0] > saved["episodes/total"] > 100
    assert resumed.gate.metrics()["episodes/aborted"] > saved["episodes/aborted"]
    texts = "".join(resumed.processing_class.decode(prompt) for prompt in sampler.asked)
    assert [puzzle["prompt"][0]["content"] in texts for puzzle in PUZZLES] == [True, True, False]


def dial(number: int) -> str:
    """Turn the safe's dial.

    Args:
        number: The next number of the code.
    """
    return "Click." if number == 1 else "The dial is stuck."


class Enumerated:
    """A policy with two calls to choose from, twice. Every group of two goes through TRL's rollout loop."""

    REWARDS = {(0, 0): 1.0, (0, 1): 0.4, (1, 0): 0.0, (1, 1): 0.2}  # noqa: RUF012
    FIRST = 0.4
    SECOND = (0.7, 0.2)
    """The chances of the call 0: in the first turn, and after each first call."""

    def __init__(self, folder):
        PartialState(cpu=True)
        tokenizer = tool_tokenizer([call(1), call(2)])
        self.calls = tokenizer.convert_tokens_to_ids([call(1), call(2)])
        self.script = []
        self.prompts = itertools.repeat(PUZZLES[0]["prompt"])
        problem = self

        class Scripted(AsyncRolloutLoop):
            async def generate_one_turn(self, prompt_ids):
                reply = [problem.calls[problem.script.pop(0)], tokenizer.eos_token_id]
                return TurnRecord(prompt_ids, reply, [-0.6, 0.0], output_mask=[1, 0])

        def reward(completion_ids, **_):
            return [self.REWARDS[tuple(map(self.calls.index, ids[::2]))] for ids in completion_ids]

        gate = doomcut.Gate(recall=0.5, guarantee="expected", skip_below=0, success_at=1)
        self.connection, theirs = multiprocessing.Pipe()
        factory = LoopFactory(Scripted, success=None, state=gate.snapshot(), connection=theirs)
        shared = dict.fromkeys(["token_allowance", "heartbeat_value", "failed_event", "exception_info_queue"])
        self.loop = factory(
            config=trl.AsyncGRPOConfig(folder, use_cpu=True, bf16=False, max_tool_calling_iterations=1),
            model_name="toy",
            dataset=Dataset.from_list(PUZZLES),
            reward_funcs=[reward],
            processing_class=tokenizer,
            eos_token_ids=[tokenizer.eos_token_id],
            rollout_buffer=queue.Queue(),
            model_version_value=SimpleNamespace(value=0),
            metrics_queue=queue.Queue(),
            tools=[dial],
            **shared,
        )
        asyncio.run(self.loop.setup())
        self.groups = itertools.count()
        for _ in range(40):
            self.play(list(self.REWARDS))

        # From here on the gate learns nothing, and each episode's draw is chosen.
        gate = self.loop.gate
        batch = gate.open_batch(10**6)
        self.draws = []
        self.sessions = []

        def start(task, visit):
            self.sessions.append(Session(batch, batch.setup(task, visit), task, visit, 0))
            vars(self.sessions[-1])["_draws"] = Draws(audit=self.draws.pop(0), skip=0)
            return self.sessions[-1]

        gate.start = start
        self.scale = gate.scale()

    def play(self, episodes):
        """Return the rows that TRL would train on, for a group of these episodes."""
        return asyncio.run(self._play(episodes))

    async def _play(self, episodes):
        group_id = next(self.groups)
        assert self.loop.filter_prompt(0, PUZZLES[0], epoch=group_id)
        rollouts = []
        for episode in episodes:
            self.script = list(episode)
            rollouts.append(await self.loop.generate_one(next(self.prompts), [dial], group_id=group_id))
        group = RolloutGroup(
            prompts=[PUZZLES[0]["prompt"]] * len(rollouts),
            reward_kwargs={},
            completions=[each.completion for each in rollouts],
            completions_ids=[each.completion_ids for each in rollouts],
            completions_sequences=[_chain_to_sequences(each)[0] for each in rollouts],
            tool_call_counts=[1] * len(rollouts),
            tool_failure_counts=[0] * len(rollouts),
            model_version=0,
            group_id=group_id,
            row_index=0,
            env_rewards=[],
            rollout_rewards=[None] * len(rollouts),
        )
        self.latest_group = group
        return await self.loop._score_group(group)

    def chance(self, episode):
        first, second = episode
        return abs(first - self.FIRST) * abs(second - self.SECOND[first])

    def scores(self, episode):
        """For each turn, the gradient of its call's log-probability in the three logits."""
        scores = [np.array([1 - episode[0] - self.FIRST, 0, 0])]
        if len(episode) == 2:
            scores.append(np.eye(3)[1 + episode[0]] * (1 - episode[1] - self.SECOND[episode[0]]))
        return np.array(scores)

    def gradients(self):
        """Return the mean gradient of a group's rows, apart for the groups whose true rewards are equal."""
        cases = []
        for episode in self.REWARDS:
            self.draws = [0, 0]
            self.play([episode, episode])
            audit = self.sessions[-1].outcome.audit_probability or 1
            cases.append((episode, 0, self.chance(episode) * audit))
            if audit < 1:
                cases.append((episode, 0.999999, self.chance(episode) * (1 - audit)))
        assert len(cases) > len(self.REWARDS)
        totals = defaultdict(float)
        for pair in itertools.product(cases, repeat=2):
            episodes, draws, odds = zip(*pair, strict=True)
            self.draws = list(draws)
            rows = self.play(episodes)
            assert [each.outcome.aborted for each in self.sessions[-2:]] == [draw > 0 for draw in draws]
            is_equal = episodes[0] == episodes[1] and not any(draws)
            for row in rows:
                played = [self.calls.index(token) for token in row.input_ids[row.completion_mask == 1]]
                totals[is_equal] += math.prod(odds) * np.asarray(row.advantage) @ self.scores(played) / 2
        return totals[False], totals[True]


def test_the_mean_gradient_is_the_true_one_despite_the_filter_on_equal_rewards(tmp_path):
    problem = Enumerated(tmp_path)
    scale = problem.scale
    factor = scale.trained_share / scale.varied_share / scale.group_std
    true = sum(
        problem.chance(each) * reward * problem.scores(each).sum(0)
        for each, reward in problem.REWARDS.items()
    )
    of_varied, of_equal = problem.gradients()
    assert of_varied + of_equal == pytest.approx(factor * true, rel=1e-6)
    assert of_varied != pytest.approx(factor * true, rel=0.05)


def test_a_group_without_advantages_is_dropped_but_keeps_its_length(tmp_path):
    problem = Enumerated(tmp_path)
    problem.loop.gate = doomcut.Gate()
    assert problem.play([(0, 0), (0, 0)]) == []
    assert all(problem.latest_group.completions_sequences)  # TRL sizes its next groups by these


def test_rollouts_whose_prompts_differ_are_still_one_group(tmp_path):
    problem = Enumerated(tmp_path)
    problem.loop.gate = doomcut.Gate()
    problem.loop._factory.rows_name_tasks = False
    problem.prompts = itertools.cycle(puzzle["prompt"] for puzzle in PUZZLES)
    problem.play([(0, 0), (1, 0)])
    assert problem.loop.gate.scale().varied_share == 1


def test_the_loss_is_divided_by_the_tokens_of_earlier_steps(agent, tmp_path):
    import torch

    def divisors(mode):
        with job(agent, tmp_path) as (arguments, _):
            trainer = AsyncGRPOTrainer(**arguments, gate={"mode": mode})
        steps = ({"global_n_tokens": torch.tensor([tokens])} for tokens in (100.0, 500.0, 40.0))
        return [float(trainer.get_batch_samples(steps, 1, "cpu")[1]) for _ in range(3)]

    assert divisors("abort") == [100, 100, 200]
    assert divisors("shadow") == [100, 500, 40]


def test_an_aborted_environment_is_not_scored_and_returns_to_the_pool_only_if_it_is_open(caplog):
    class Kept:
        def get_reward(self):
            return 1.0

        def close(self, door):
            raise AssertionError("this is a tool")

    class Broken(Kept):
        async def close(self):
            raise OSError("the sandbox is gone")

    async def abort():
        environment = pool.pop()
        await asyncio.create_task(release_from_rollout())
        assert await environment.get_reward() is None
        return environment

    pool = ReturningPool([Broken(), Kept()], factory=Kept)
    for environment in [asyncio.run(abort()), asyncio.run(abort())]:
        pool.append(environment)
    assert [(type(each), each.get_reward()) for each in pool] == [(Kept, 1.0)] * 2
    assert caplog.text.count("failed to close") == 1

    pool.clear()
    assert pool and isinstance(asyncio.run(abort()), Kept)  # one that is new is known too

    def refuse():
        raise OSError("the quota is spent")

    pool = ReturningPool([Broken()], factory=refuse)
    pool.append(asyncio.run(abort()))
    assert len(pool) == 0
    assert "the quota is spent" in caplog.text


def test_mistakes_are_named(agent, tmp_path, monkeypatch, caplog):
    with job(agent, tmp_path) as (arguments, _):
        with pytest.raises(ValueError, match="a trainer cannot use aim"):
            AsyncGRPOTrainer(**arguments, gate={"aim": "collection"})
        without_tools = AsyncGRPOTrainer(**arguments | {"environment_factory": None}, reward_funcs=tidy)
        assert without_tools.loop_cls is AsyncRolloutLoop
        assert "has no tools" in caplog.text
        monkeypatch.setattr(AsyncRolloutLoop, "_score_group", lambda self, groups: [])
        with pytest.raises(RuntimeError, match=r"AsyncRolloutLoop\._score_group has changed"):
            AsyncGRPOTrainer(**arguments)


@pytest.mark.parametrize(
    ("calls", "busy_seconds", "lost"),
    [
        ([0.001] * 1000, 0, 0.0105),  # each holds up its own rollout, and seldom another
        ([1.0], 0, 0.51),  # 100 replies come meanwhile, and wait half a second each
        ([0.001] * 1000, 10, 1.0),  # a loop that is never idle loses all of it
    ],
)
def test_the_gates_time_counts_as_far_as_it_holds_up_the_rollouts(monkeypatch, calls, busy_seconds, lost):
    clock = iter([0, busy_seconds, busy_seconds])
    monkeypatch.setattr(hold_ups, "time", SimpleNamespace(process_time=lambda: next(clock)))
    counter = hold_ups.HoldUps()
    for seconds in calls:
        counter.add(seconds)
    for _ in range(1000):
        counter.add_reply()
    assert counter.take_lost(10, rollouts=100) == pytest.approx(lost)
    assert counter.take_lost(10, rollouts=100) == 0
