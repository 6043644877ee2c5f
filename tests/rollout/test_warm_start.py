import numpy as np
import torch

from doomcut.envs import TextCraftSuite
from doomcut.rollout import load_config
from doomcut.rollout.agent.chat import Chat
from doomcut.rollout.agent.warm_start import IGNORED, demonstrations, warm_started
from doomcut.rollout.engines.hf.engine import load_model
from support.models import teacher_forced, tiny_tokenizer


def test_a_warm_start_learns_the_replies_and_is_cached(tiny_model):
    config = load_config("quickstart", [f"model.name={tiny_model}", "model.warm_start.learning_rate=1e-2"])
    folder = warm_started(config, "tiny")
    chat = Chat(tiny_tokenizer(), config.env.build_prompt())
    ids, labels = demonstrations(config.env, chat, config.model.warm_start)[0]
    replies = np.array(labels) != IGNORED
    assert tiny_tokenizer().decode(np.array(ids)[replies]).startswith("get ")

    before, after = (load_model(str(path), "cpu") for path in (tiny_model, folder))
    likelihood = [np.array(teacher_forced(model, ids)[0])[replies].mean() for model in (before, after)]
    assert likelihood[1] > likelihood[0] + 1
    assert torch.equal(before.get_input_embeddings().weight, after.get_input_embeddings().weight)

    written = (folder / "model.safetensors").stat().st_mtime_ns
    assert warm_started(config, "tiny") == folder
    assert (folder / "model.safetensors").stat().st_mtime_ns == written


def test_demonstrations_use_no_test_goal():
    config, tokenizer = load_config("quickstart"), tiny_tokenizer()
    episodes = demonstrations(config.env, Chat(tokenizer, config.env.build_prompt()), config.model.warm_start)
    goals = {tokenizer.decode(ids).partition("Goal: craft ")[2].partition(".")[0] for ids, _ in episodes}
    assert len(goals) == len(episodes)
    assert goals <= set(TextCraftSuite(split="train").task_names())
