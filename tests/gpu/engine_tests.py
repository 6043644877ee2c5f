"""The transformers engine on the model and the device of `make test-gpu`, which alone collects this file."""

import asyncio
import os

import pytest

from doomcut.rollout import load_config
from doomcut.rollout.config import EngineConfig, SamplingConfig
from doomcut.rollout.engines.hf.engine import TransformersEngine, load_model
from support.engines import TEMPERATURE, ask, assert_matches_plain_pass, churn

JOB = load_config(os.environ["DOOMCUT_GPU_JOB"])


def model():
    """In float32, where a small mistake cannot pass for rounding. Doctor checks bfloat16."""
    return load_model(JOB.model.name, JOB.engine.device, "float32")


@pytest.fixture(scope="module")
def reference():
    return model()


@pytest.fixture
def engine():
    engine = TransformersEngine(
        model(), 6, SamplingConfig(temperature=TEMPERATURE), EngineConfig(step_tokens=128)
    )
    yield engine
    engine.close()


def test_tap_and_logprobs_match_a_plain_pass_under_churn(engine, reference):
    depth = reference.config.num_hidden_layers
    layers = 1, (depth + 1) // 2, depth
    turns = asyncio.run(churn(engine, 12, layers, longest_prompt=300))
    assert len(turns) > 20
    assert_matches_plain_pass(reference, turns, layers)


def test_sleep_moves_the_weights_to_the_host_and_waking_changes_no_reply(engine):
    async def play():
        before = await ask(engine, "e", range(50), stop=frozenset())
        await engine.sleep()
        assert engine.runner.model.device.type == "cpu"
        await engine.wake()
        assert engine.runner.model.device.type == JOB.engine.device
        assert (await ask(engine, "e", range(50), stop=frozenset())).token_ids == before.token_ids

    asyncio.run(play())
