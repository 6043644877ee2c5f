"""The recipes in examples/, on each package's own classes. Each test skips where its package is missing.

`make test-verifiers` has skyrl-gym. The others need torch, and docs/contributing.md says how to run them.
"""

import asyncio
import random
import runpy
from types import SimpleNamespace

import pytest

from support import REPOSITORY

pytestmark = pytest.mark.verifiers

EPISODES = 240


def recipe(name):
    """The example's names, and the `sessions` that its gate starts."""
    example = SimpleNamespace(**runpy.run_path(str(REPOSITORY / "examples" / name)), sessions=[])
    start = example.gate.start

    def start_and_keep(*arguments):
        example.sessions.append(start(*arguments))
        return example.sessions[-1]

    example.gate.start = start_and_keep
    return example


@pytest.fixture(scope="module")
def tokenizer():
    from support.scripted_model import byte_tokenizer

    return byte_tokenizer()


@pytest.fixture(scope="module")
def skyrl_recipe():
    pytest.importorskip("skyrl_gym")
    return recipe("skyrl_env.py")


def guess(rng, context):
    """Its first reply tells whether it will find the answer, 42."""
    if "hopeless" in context:
        return "#### 42" if rng.random() < 0.01 else "still hopeless #### 7"
    if "nearly" in context:
        return "#### 42"
    return "nearly #### 7" if rng.random() < 0.5 else "hopeless #### 7"


def assert_gated(example, rewards, before=0):
    """What the trainer gets adds up to the gate's corrected rewards."""
    metrics = example.gate.metrics()
    assert metrics["episodes/total"] - before == len(rewards)
    assert (metrics["episodes/lost"], metrics["stop/error"]) == (0, 0)
    assert metrics["episodes/aborted"] > 10
    corrected = [session.outcome.corrected_reward for session in example.sessions[before:]]
    assert sum(rewards) == pytest.approx(sum(corrected), rel=1e-5)


def test_skyrl_s_environment(skyrl_recipe):
    import skyrl_gym
    from skyrl_gym.metrics import aggregate_for_environment

    rng, rewards, metrics = random.Random(0), [], []
    for number in range(EPISODES):
        env = skyrl_gym.make("gsm8k_gated", extras={"reward_spec": {"ground_truth": "42"}, "max_turns": 8})
        env.init([{"role": "user", "content": f"Question {number % 30}"}])
        context, steps = "", []
        while len(steps) < 6 and not (steps and steps[-1]["done"]):  # as `max_input_length` would
            context += (reply := guess(rng, context))
            steps.append(env.step(reply))
        metrics.append(env.get_metrics())
        env.close()
        rewards.append(sum(step["reward"] for step in steps))
    assert_gated(skyrl_recipe, rewards)
    logged = aggregate_for_environment("gsm8k_gated", metrics)
    assert logged["doomcut/episodes/aborted"] > 10 and 2 < logged["avg_steps"] < 4


def test_skyrl_s_generator(skyrl_recipe, tokenizer):
    module = pytest.importorskip("skyrl.train.generators.skyrl_gym_generator")
    rng, earlier = random.Random(1), skyrl_recipe.gate.metrics()

    class Engine:
        async def generate(self, asked, model=None):
            reply = guess(rng, tokenizer.decode(asked["prompt_token_ids"][0]))
            ids = tokenizer.encode(reply + "<|end|>")
            return {"responses": [reply], "response_ids": [ids], "stop_reasons": ["stop"]}

        async def finish_session(self, session):
            pass

    config = module.GeneratorConfig(max_turns=8, max_input_length=700, batched=False)
    config.sampling_params.logprobs = None
    generator, rewards = module.SkyRLGymGenerator(config, module.SkyRLGymConfig(), Engine(), tokenizer), []
    for _ in range(EPISODES // 16):
        batch = {
            "prompts": [[{"role": "user", "content": f"Question {n}"}] for n in range(16)],
            "env_classes": ["gsm8k_gated"] * 16,
            "env_extras": [{"reward_spec": {"ground_truth": "42"}} for _ in range(16)],
        }
        out = asyncio.run(generator.generate(batch, disable_tqdm=True))
        rewards += map(sum, out["rewards"])
    assert_gated(skyrl_recipe, rewards, before=earlier["episodes/total"])
    assert out["rollout_metrics"]["environment/doomcut/episodes/aborted"] > earlier["episodes/aborted"]


def test_tinker_s_rollouts(tokenizer):
    rollouts = pytest.importorskip("tinker_cookbook.rl.rollouts")
    from tinker_cookbook.completers import TokensWithLogprobs
    from tinker_cookbook.renderers import get_renderer
    from tinker_cookbook.rl.message_env import EnvFromMessageEnv, MessageEnv, MessageStepResult
    from tinker_cookbook.rl.rollout_limits import RolloutLimits
    from tinker_cookbook.rl.types import EnvGroupBuilder

    ours, rng = recipe("tinker_env.py"), random.Random(0)

    class Quiz(MessageEnv):
        async def initial_observation(self):
            self.messages = [{"role": "user", "content": "Guess."}]
            return self.messages

        async def step(self, message):
            self.messages += [message, {"role": "user", "content": "Wrong."}]
            right = "42" in message["content"]
            return MessageStepResult(1.5 if right else -0.01, right, self.messages)

    class Quizzes(EnvGroupBuilder):
        async def make_envs(self):
            renderer, limits = get_renderer("role_colon", tokenizer), RolloutLimits(max_turns=6)
            return [EnvFromMessageEnv(renderer, Quiz(), rollout_limits=limits) for _ in range(8)]

    async def policy(context, stop):
        ids = tokenizer.encode(f" {guess(rng, tokenizer.decode(context.to_ints()))}\n\nUser:")
        return TokensWithLogprobs(ids, [0.0] * len(ids))

    builder = ours.GatedGroup(Quizzes(), tokenizer)
    groups = [asyncio.run(rollouts.do_group_rollout(builder, policy)) for _ in range(EPISODES // 8)]
    assert_gated(ours, [reward for group in groups for reward in group.get_total_rewards()])
    aborted = sum(each["doomcut/aborted"] for group in groups for each in group.metrics_G)
    assert aborted == ours.gate.metrics()["episodes/aborted"]


def test_openrlhf_s_executor(tokenizer):
    pytest.importorskip("openrlhf.utils.agent")
    ours, rng = recipe("openrlhf_agent.py"), random.Random(0)

    class Engine:
        async def generate(self, ids, sampling, multi_modal_data):
            reply = guess(rng, tokenizer.decode(ids))
            sampled = SimpleNamespace(text=reply, token_ids=tokenizer.encode(reply), finish_reason="stop")
            return SimpleNamespace(outputs=[sampled])

    def execute(label):
        sampling = SimpleNamespace(max_tokens=30, logprobs=None)
        limits = {"sampling_params": sampling, "max_length": 220, "hf_tokenizer": tokenizer}
        return asyncio.run(
            ours.AgentExecutor().execute(prompt="Guess.", label=label, llm_engine=Engine(), **limits)
        )

    results = [execute("42") for _ in range(EPISODES)]
    assert {execute("eval 42")["reward"] for _ in range(20)} == {0, 1}
    assert_gated(ours, [each["reward"] for each in results])
    aborted = sum(each["extra_logs"]["doomcut/aborted"] for each in results)
    assert aborted == ours.gate.metrics()["episodes/aborted"]
