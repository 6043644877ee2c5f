import itertools
import subprocess
import sys
from dataclasses import replace
from functools import cache

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit

import doomcut
from doomcut.envs.spaces import AnyText
from doomcut.rollout.gating.budget import Allowance
from doomcut.rollout.gating.draws import audit_draw
from doomcut.rollout.gating.session import Session
from support import REPOSITORY
from support.gates import flags_from
from support.manual import examples
from support.tracking import wandb_points

CHANCES = np.array([0.4, 0.55, 0.3, 0.6])
"""Of the action 1 in each turn. The parameters are their logits."""
PATHS = np.array(list(itertools.product([0, 1], repeat=4)))
PROBABILITIES = np.where(PATHS, CHANCES, 1 - CHANCES).prod(axis=1)


class Bits(gymnasium.Env):
    """Four choices, each with a reward of its own, and a bonus for three ones."""

    observation_space = action_space = AnyText()
    closed = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options, self.bits = options, []
        return "Choose.", {}

    def step(self, action):
        self.bits.append(bit := int(action))
        done = len(self.bits) == 4
        reward = 0.125 * len(self.bits) * bit - 0.0625 + 3 * (done and sum(self.bits) >= 3)
        return "fine" if bit else "wrong", reward, done, False, {"rejected": not bit}

    def close(self):
        self.closed = True


def run(env, path, **reset):
    env.reset(**reset)
    steps = []
    for bit in path:
        steps.append(env.step(str(bit)))
        if any(steps[-1][2:4]):
            break
    return steps


def rewards_of(steps):
    return [step[1] for step in steps]


def test_an_abort_is_a_truncation_and_rewards_add_up_to_the_corrected_reward():
    env = RecordEpisodeStatistics(doomcut.GatedEnv(Bits(), flags_from(2, audit_probability=0.25)))
    found, own = set(), rewards_of(run(Bits(), [1, 1, 1, 1]))
    for _ in range(20):
        steps = run(env, [1, 1, 1, 1])
        *_, terminated, truncated, info = steps[-1]
        decision, outcome = info["doomcut"]["decision"], info["doomcut"]["outcome"]
        assert info["episode"]["r"] == pytest.approx(outcome.corrected_reward)
        assert [step[4]["doomcut"]["reward"] for step in steps] == own[: len(steps)]
        assert (steps[0][1], steps[0][4]["doomcut"]["outcome"], info["rejected"]) == (own[0], None, False)
        found.add(
            (len(steps), terminated, truncated, decision.stop, outcome.reward, round(info["episode"]["r"], 9))
        )
    assert found == {(2, False, True, True, None, 0.25), (4, True, False, False, 4.0, 0.25 + 3.75 * 4)}


@pytest.fixture(scope="module")
def gradual():
    """A batch of an online gate that has learnt, with no limit on aborts. Its chance falls more than once."""
    rng, gate = np.random.default_rng(0), doomcut.Gate(recall=0.6, guarantee="expected", success_at=2)
    env = doomcut.GatedEnv(Bits(), gate)
    for path in rng.choice(PATHS, 600, p=PROBABILITIES):
        run(env, path)
    batch = gate.open_batch(10**6)
    batch.policy = replace(batch.policy, threshold=-1.0)
    batch.allowance = Allowance(batch.audit_probability, most_aborts=10**6)
    # Unlike `start`, this gives a name the same draw each time.
    gate.start = lambda task, visit, sample: Session(batch, batch.setup(task, visit), task, visit, sample)
    return gate


@cache
def samples_by_draw():
    return sorted((audit_draw(0, "task", 0, sample), sample) for sample in range(2000))


def endings(gate, wrap):
    """Each path with each way in which its draw can fall, and the probability of both."""
    for path, probability in zip(PATHS, PROBABILITIES, strict=True):
        lower = 0.0
        while lower < 1:  # it ends the same way for all draws up to the chance that it last survived
            sample = next(sample for draw, sample in samples_by_draw() if draw >= lower)
            env = doomcut.GatedEnv(Bits(), gate)
            steps = run(wrap(env), path, options={"doomcut": {"task": "task", "visit": 0, "sample": sample}})
            outcome = env.finish()
            assert sum(rewards_of(steps)) == pytest.approx(outcome.corrected_reward)
            upper = outcome.chances[-2] if outcome.aborted else outcome.chances[-1]
            yield probability * (upper - lower), path, rewards_of(steps)
            lower = upper


def one_number(rewards):
    return np.full(len(rewards), sum(rewards))


def discounted_to_go(rewards):
    return np.array([np.polyval(rewards[turn:][::-1], 0.9) for turn in range(len(rewards))])


@pytest.mark.parametrize("returns", [one_number, discounted_to_go])
@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: TimeLimit(env, 3)], ids=["whole", "cut outside"]
)
def test_the_gradient_is_unbiased_under_gradual_stopping(gradual, returns, wrap):
    def gradient(everything):
        """Of RLOO in groups of two, whose baseline is the other episode's sum."""
        total = np.zeros(4)
        for (chance, path, own), (other, _, sibling) in itertools.product(everything, repeat=2):
            total[: len(own)] += chance * other * (path - CHANCES)[: len(own)] * (returns(own) - sum(sibling))
        return total

    plain = [
        (p, path, rewards_of(run(wrap(Bits()), path))) for p, path in zip(PROBABILITIES, PATHS, strict=True)
    ]
    gated = list(endings(gradual, wrap))
    assert sum(chance for chance, *_ in gated) == pytest.approx(1)
    assert len(gated) > 2 * len(plain)
    assert gradient(gated) == pytest.approx(gradient(plain), abs=1e-12)
    uncorrected = [(p, path, rewards_of(run(Bits(), path))[: len(paid)]) for p, path, paid in gated]
    assert np.abs(gradient(uncorrected) - gradient(plain)).max() > 0.01


def test_shadow_mode_changes_nothing():
    env = doomcut.GatedEnv(Bits(), flags_from(1, mode="shadow"))
    for path in PATHS:
        steps = run(env, path)
        assert all(step[4].pop("doomcut")["decision"].flagged for step in steps)
        assert steps == run(Bits(), path)


def test_an_episode_that_a_limit_inside_ends_is_not_aborted_and_has_its_reward():
    env = doomcut.GatedEnv(TimeLimit(Bits(), 2), flags_from(2, audit_probability=1e-6))
    *_, terminated, truncated, info = run(env, [1, 1, 1])[-1]
    outcome = info["doomcut"]["outcome"]
    assert (terminated, truncated, outcome.aborted, outcome.reward) == (False, True, False, 0.25)


def test_an_episode_that_is_left_or_breaks_has_no_reward():
    env = doomcut.GatedEnv(Bits(), gate := doomcut.Gate(success_at=1))
    run(env, [1])
    with pytest.raises(ValueError, match="invalid literal"):
        env.step("two")
    run(env, [1])
    with pytest.raises(ValueError, match="invalid literal"):
        env.step("two")
    assert [env.step("1")[2] for _ in range(3)] == [False, False, True]  # a loop may catch it and go on
    run(env, [1])
    env.close()
    assert env.unwrapped.closed
    totals = [gate.metrics()[key] for key in ("episodes/total", "stop/error", "reward/mean_estimated")]
    assert totals == [3, 2, 4.0]


def test_a_limit_outside_the_wrapper_counts_as_one_inside():
    inside, outside = doomcut.Gate(), doomcut.Gate()
    for env in (
        doomcut.GatedEnv(TimeLimit(Bits(), 2), inside),
        TimeLimit(doomcut.GatedEnv(Bits(), outside), 2),
    ):
        run(env, [1, 1, 1])
        env.reset()
    assert outside.metrics()["reward/mean_estimated"] == inside.metrics()["reward/mean_estimated"] == 0.25


def test_a_reset_that_no_step_follows_is_no_episode():
    """Vector environments reset once more than they run."""
    gate = doomcut.Gate()
    envs = gymnasium.vector.SyncVectorEnv([lambda: doomcut.GatedEnv(Bits(), gate)] * 2)
    envs.reset()
    infos = [envs.step(("1", "0"))[4] for _ in range(5)]
    envs.close()
    assert [each.success for each in infos[3]["doomcut"]["outcome"]] == [True, False]
    assert [gate.metrics()[key] for key in ("episodes/total", "stop/error", "episodes/lost")] == [2, 0, 0]


def test_tasks_pairing_and_what_the_gate_is_told(monkeypatch):
    env = doomcut.GatedEnv(Bits(), flags_from(1, audit_probability=0.5))

    def outcome(**options):
        return run(env, [1] * 4, options=options)[-1][4]["doomcut"]["outcome"]

    assert outcome().task == outcome().task != outcome(task=7).task == "7"
    assert outcome(task=7, doomcut={"task": "named"}).task == "named"
    assert env.unwrapped.options == {"task": 7}
    aborts = []
    for _ in range(2):
        env.gate = flags_from(1, audit_probability=0.5)
        aborts.append([outcome(doomcut={"visit": 3, "sample": n}).aborted for n in range(12)])
    assert aborts[0] == aborts[1] and len(set(aborts[0])) == 2

    told = []
    monkeypatch.setattr(
        Session, "check", lambda _, m, **k: told.append((m[1], k)) or doomcut.Decision(*[0] * 5)
    )
    env.reset()
    env.step("0", "Thought: hm. Action: 0", tokens=9)
    assert told == [
        ({"role": "assistant", "content": "Thought: hm. Action: 0"}, {"tokens": 9, "error": True})
    ]


def test_few_shot_replies_are_not_turns():
    shots = [{"role": role, "content": "text"} for role in ("system", "user", "assistant", "user")]
    episode = doomcut.GatedEpisode(doomcut.Gate(), shots)
    assert episode.step("reply", [{"role": "tool", "content": "fine"}], 1, True) == (1, True)
    assert (episode.outcome.turns, episode.metrics()["doomcut/success_estimated"]) == (1, 1)
    assert shots[2]["role"] == "assistant"


def test_misuse_is_named():
    with pytest.raises(TypeError, match=r"one doomcut\.Gate or SharedGate"):
        doomcut.GatedEnv(Bits(), {"recall": 0.9})
    with pytest.raises(ValueError, match="audit_probability above 0"):
        doomcut.GatedEnv(Bits(), flags_from(1, audit_probability=0))
    with pytest.raises(TypeError, match="a string or OpenAI-format messages, not array"):
        doomcut.GatedEnv(gymnasium.make("CartPole-v1"), doomcut.Gate()).reset()
    env = doomcut.GatedEnv(Bits(), flags_from(1, audit_probability=1e-6))
    with pytest.raises(ValueError, match="takes task, visit and sample, not 'group'"):
        env.reset(options={"doomcut": {"group": 1}})
    for _ in ("before a reset", "after an abort"):
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step("1")
        assert len(run(env, [1, 1])) == 1
    episode = doomcut.GatedEpisode(doomcut.Gate(), "Go.")
    with pytest.raises(ValueError, match=r"must be a finite number.*not nan"):
        episode.step("reply", "answer", float("nan"), False)
    with pytest.raises(TypeError, match="a reply cannot be list"):
        episode.step([1, 2], "answer", 0, False)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_gymnasium_s_own_checker_passes():
    env = gymnasium.make("doomcut.envs:TextCraft-v0")
    check_env(doomcut.GatedEnv(env, gate := doomcut.Gate()), skip_render_check=True, skip_close_check=True)
    assert gate.metrics()["episodes/total"]


def test_it_loads_neither_torch_nor_ray():
    code = "import doomcut, sys; assert 'gymnasium' not in sys.modules; doomcut.GatedEnv; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"torch", "ray", "gymnasium"} & set(loaded.split()) == {"gymnasium"}


def test_environments_in_other_processes_share_a_gate(ray_cluster):
    import ray

    def work(gate):
        env = doomcut.GatedEnv(gymnasium.make("doomcut.envs:TextCraft-v0", max_episode_steps=4), gate)
        total = 0.0
        for _ in range(30):
            env.reset()
            over = False
            while not over:
                _, reward, _, over, _ = env.step("inventory")
                total += reward
        return total

    gate = doomcut.SharedGate.of(flags_from(2, audit_probability=0.25), timeout=60)
    total, metrics = (
        sum(ray.get([ray.remote(num_cpus=0)(work).remote(gate) for _ in range(2)])),
        gate.metrics(),
    )
    # The actor's draws take entropy. All 60 are aborts with a chance of 3e-8.
    assert 0 < metrics["episodes/aborted"] < metrics["episodes/total"] == 60
    # No episode earns anything, and the forecast at each flag is 0.25.
    assert total == pytest.approx(0.25 * metrics["episodes/aborted"] - 0.75 * metrics["episodes/audited"])


def test_the_example(tmp_path):
    subprocess.run([sys.executable, REPOSITORY / "examples" / "gym_wrapper.py"], cwd=tmp_path, check=True)
    points = wandb_points(tmp_path)
    last = points[-1]
    assert last["episodes/aborted"] > 50 and last["saved/fraction_estimated"] > 0.05
    assert last["recall/estimated"] > 0.85
    # The mean corrected reward and the gate's own figure are two estimates of the same thing.
    mean_return = np.mean([each["train/return"] for each in points])
    assert mean_return == pytest.approx(last["reward/mean_estimated"], abs=0.02)


def test_the_manual_s_example(capsys):
    [code] = [block for block in examples("own-loop.md") if "GatedEnv" in block]
    exec(code, {})
    assert "still learning" in capsys.readouterr().out


class Unpaid(Bits):
    """It pays nothing, and ends with a win at the first one. `report` makes its `info` from that."""

    def __init__(self, report):
        self.report = report

    def step(self, action):
        won = action == "1"
        return "fine", 0.0, won, False, self.report(won)


@pytest.mark.parametrize(
    "report",
    [
        lambda won: {"success": won},
        lambda won: {"is_success": np.float32(won)},
        lambda won: {"success": True} if won else {},
    ],
    ids=["always", "is_success", "only with a win"],
)
@pytest.mark.parametrize("success_at", [0, 1])
def test_the_environments_verdict_decides_success(report, success_at):
    env = doomcut.GatedEnv(TimeLimit(Unpaid(report), 3), doomcut.Gate(success_at=success_at))
    endings = [run(env, path)[-1][4]["doomcut"]["outcome"] for path in ([0, 1], [0, 0, 0], [1])]
    assert [outcome.success for outcome in endings] == [True, False, True]
