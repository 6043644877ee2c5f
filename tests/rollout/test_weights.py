"""Weight updates, through real actors."""

import itertools
import json
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from doomcut.rollout import Collector, load_config
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.runtime.folders import Folder
from doomcut.rollout.weights.files import WeightFiles, read_shapes, read_weights
from doomcut.rollout.weights.sources import WeightChecker
from support.envs import gym_config
from support.models import assert_played_by, tiny_llama, tiny_tokenizer, with_lora
from support.towers import tiny_qwen35


def tied(seed=0):
    return tiny_llama("qwen2", seed, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    tied().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def collector(runtime, base):
    config = load_config(
        gym_config(base, "Cue-v0", ["a"], runtime=runtime), ["workers.count=2", "workers.slots=2"]
    )
    with Collector(config) as collector:
        yield collector


def assert_plays(collector, model):
    episodes = list(collector.play(draw_episodes(collector.config, range(4))))
    assert {(e.worker, e.policy_version) for e in episodes} == {
        (n, collector.policy_version) for n in range(len(collector.workers))
    }
    assert_played_by(model, episodes)


def test_every_kind_of_source(collector, tmp_path):
    assert_plays(collector, tied())
    assert collector.update_weights(tied(1).state_dict()) == 1
    assert_plays(collector, tied(1))
    collector.update_weights(
        {f"module._orig_mod.{name}": value for name, value in tied(2).named_parameters()}
    )
    assert_plays(collector, tied(2))
    collector.update_weights({name: value.clone() for name, value in tied(1).state_dict().items()})
    collector.update_weights(tied(3).bfloat16())
    rounded = tied()  # its rotary frequencies, which are not weights, stay exact
    rounded.load_state_dict(tied(3).bfloat16().state_dict())
    assert_plays(collector, rounded)
    tied(4).save_pretrained(tmp_path / "whole", max_shard_size="100KB")
    collector.update_weights(tmp_path / "whole")
    assert_plays(collector, tied(4))
    for rank in (2, 4):  # each is added to the starting model, and not to the one before
        adapted = with_lora(tied(), r=rank)
        adapted.save_pretrained(tmp_path / "adapter")
        collector.update_weights(adapted if rank == 2 else str(tmp_path / "adapter"))
        assert_plays(collector, adapted)
    metrics = collector.metrics()
    assert metrics["weights/version"] == 7
    assert metrics["weights/update_seconds"] > 0


def test_an_update_inside_the_loop_gives_each_episode_one_version(collector):
    first = collector.update_weights(tied(1))
    episodes = collector.play(draw_episodes(collector.config, range(100)))
    played = list(itertools.islice(episodes, 3))
    collector.update_weights(tied(2))
    played += episodes
    assert sorted(episode.spec.visit for episode in played) == list(range(100))
    for seed in (1, 2):
        of_version = [episode for episode in played if episode.policy_version == first + seed - 1]
        assert of_version
        assert_played_by(tied(seed), of_version)


@pytest.mark.parametrize("runtime", [pytest.param("ray", marks=pytest.mark.slow)], indirect=True)
def test_a_restarted_worker_plays_the_latest_weights(collector):
    collector.update_weights(tied(5))
    collector.pool.workers[0].kill(restart=True)
    time.sleep(0.5)
    with closing(collector.play(draw_episodes(collector.config, range(10**6)))) as episodes:
        assert_played_by(tied(5), [next(episode for episode in episodes if episode.worker == 0)])
    collector.pool.workers[1].kill(restart=True)
    collector.update_weights(tied(4))
    assert_plays(collector, tied(4))
    collector.update_weights(adapted := with_lora(tied()))
    collector.pool.workers[0].kill(restart=True)
    time.sleep(0.5)
    with closing(collector.play(draw_episodes(collector.config, range(10**6)))) as episodes:
        assert_played_by(adapted, [next(episode for episode in episodes if episode.worker == 0)])


def test_weights_that_come_during_sleep_are_loaded_on_waking(collector):
    collector.sleep()
    collector.update_weights(tied(6))
    with pytest.raises(RuntimeError, match="asleep"):
        assert_plays(collector, tied(6))
    collector.wake()
    assert_plays(collector, tied(6))


def test_weights_that_do_not_fit_are_refused_and_the_old_play_on(collector, tmp_path):
    version, state = collector.update_weights(tied(7)), tied().state_dict()
    tied().save_pretrained(tmp_path / "cut")
    (tmp_path / "cut" / "model.safetensors").write_bytes(b"half")
    with_lora(tied(), use_dora=True).save_pretrained(tmp_path / "dora")
    (untied := tiny_llama("qwen2")).save_pretrained(tmp_path / "untied")
    for source, message in [
        (
            state | {"value_head.weight": torch.zeros(1)},
            "1 tensors are not the model's, such as value_head.weight",
        ),
        (
            {name: state[name] for name in state if name != "model.norm.weight"},
            "missing, such as model.norm.weight",
        ),
        (state | {"model.norm.weight": torch.zeros(3)}, r"has the shape \(3,\), and the model's has \(48,\)"),
        (with_lora(tied()).state_dict(), "pass the PEFT model"),
        (with_lora(tiny_llama(hidden_size=24)), "has the shape"),
        (tmp_path / "dora", "uses use_dora"),
        (with_lora(tied(), init_lora_weights="pissa"), "pissa, which changes the frozen weights"),
        (with_lora(tied(), modules_to_save=["embed_tokens"]), "tied to another.*embed_tokens"),
        (untied, "lm_head.weight differs from model.embed_tokens.weight"),
        (tmp_path / "untied", "lm_head.weight differs"),
        (tmp_path / "cut", "is damaged"),
        (tmp_path / "none", "is not a folder"),
        (tmp_path, "holds neither"),
        ([1], "not this list"),
    ]:
        with pytest.raises(ValueError, match=message):
            collector.update_weights(source)
    assert collector.policy_version == version
    assert_plays(collector, tied(7))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 9, "v_proj": 1}},
        {"target_modules": ["k_proj"], "modules_to_save": ["model.norm"]},
    ],
)
def test_an_adapter_is_merged_as_peft_merges_it(base, settings, tmp_path):
    adapted = with_lora(tied(), **settings)
    for name, parameter in adapted.named_parameters():
        if "modules_to_save" in name:
            parameter.data += 1
    folder, is_adapter = WeightChecker(base).folder(adapted, tmp_path)
    assert is_adapter and json.loads((folder / "adapter_config.json").read_text())["r"] == 4
    merged = dict(read_weights(WeightFiles(base, str(folder))))
    torch.testing.assert_close(merged, dict(adapted.merge_and_unload().named_parameters()))


@pytest.mark.parametrize("stored", ["packed", "fp8"])
def test_a_quantised_model_takes_an_adapter_and_refuses_what_would_not_act(stored, tmp_path):
    model, name = tiny_llama(), "model.layers.0.mlp.up_proj.weight"
    state = model.state_dict()
    if stored == "fp8":
        state[name] = state[name].to(torch.float8_e4m3fn)
    else:
        state[name.replace("weight", "qweight")] = state.pop(name).int()
    save_file(state, tmp_path / "model.safetensors")
    model.config.quantization_config = {"quant_method": "fp8" if stored == "fp8" else "awq"}
    model.config.save_pretrained(tmp_path)
    checker = WeightChecker(str(tmp_path))
    folder, is_adapter = checker.folder(with_lora(tiny_llama()), tmp_path / "adapter")
    assert is_adapter
    with pytest.raises(ValueError, match="quantised"):  # a custom engine's merge
        dict(read_weights(WeightFiles(str(tmp_path), str(folder))))
    with pytest.raises(ValueError, match="quantised, so it cannot take whole weights"):
        checker.tensors(tiny_llama(seed=1))
    with pytest.raises(ValueError, match=r"quantised, so an adapter cannot replace model\.norm"):
        checker.folder(with_lora(tiny_llama(), modules_to_save=["model.norm"]), tmp_path / "more")


@pytest.mark.parametrize("ties", [False, True])
def test_a_model_is_taken_with_the_vision_tower_that_its_workers_leave_out(ties, tmp_path):
    """TRL loads the checkpoint's own class, and AutoModelForCausalLM the text model under other names."""
    (whole := tiny_qwen35(ties=ties)).save_pretrained(tmp_path)
    checker = WeightChecker(str(tmp_path))
    stored = {name: tensor for name, tensor in whole.named_parameters() if ".visual." not in name}
    assert stored.keys() <= read_shapes(str(tmp_path)).keys()  # vLLM knows no other names
    for model in (whole, AutoModelForCausalLM.from_pretrained(tmp_path)):
        torch.testing.assert_close(checker.tensors(model), stored)
        assert checker.folder(with_lora(model, target_modules=["up_proj"]), tmp_path / "adapter")[1]
    assert checker.folder(tmp_path, tmp_path) == (tmp_path, False)
    with pytest.raises(ValueError, match=r"leave model\.visual\..* out of target_modules"):
        checker.folder(with_lora(tiny_qwen35(ties=ties)), tmp_path / "adapter")


def test_the_trainer_s_gpu_cache_is_emptied_before_the_workers_wake(collector, monkeypatch):
    collector.sleep()
    asleep = []
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: asleep.append(collector.asleep))
    collector.wake()
    assert asleep[0]


def test_workers_on_one_machine_share_a_copy_of_an_update_and_the_last_removes_it(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fetched = []
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=lambda sent: fetched.append(sent) or sent))
    folder = Folder("/on/the/driver", ("model.safetensors",), "digest", {"model.safetensors": [b"new"]})
    with folder.borrowed("one") as first:
        with folder.borrowed("one") as second, folder.borrowed("two") as later:
            assert first == second != later
        assert Path(first, "model.safetensors").read_bytes() == b"new"
    assert fetched.count(b"new") == 2
    assert not list(tmp_path.rglob("*.safetensors"))
