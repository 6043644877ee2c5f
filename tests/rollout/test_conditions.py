"""A collector refuses what its cascade's promise does not cover."""

import json

import pytest
from huggingface_hub import constants

from doomcut.rollout import Collector, EpisodeSpec, load_config
from support.gates import flags_from
from support.models import CHATML, assert_played_by, tiny_llama, tiny_tokenizer

DEEP = "polished granite stairs"
SHORT = ["env.prompt=plain", "limits.turns=1", "limits.retries=0"]
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def config(tiny_model):
    return load_config(
        {"model": {"name": tiny_model}, "env": {"depths": [1], "split": "train"}, "runtime": "local"}
    )


def cascade_for(config, promise="new_tasks"):
    conditions = {
        k: v for k, v in Collector(config).conditions.items() if promise == "pool" or k != "env.tasks"
    }
    return flags_from(1).cascade.model_copy(update={"conditions": conditions, "promise": promise})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.depths=[4]", r"env.depths is \[4\], but was \[1\]"),
        (f"env.tasks=[{DEEP}]", r"env.depths is \[4\], but was \[1\]"),
        ("model.dtype=bfloat16", "model.dtype is 'bfloat16', but was 'float32'"),
        ("engine.options.quantization=fp8", "engine.options is {'quantization': 'fp8'}"),
    ],
)
def test_other_conditions_are_named(config, override, message):
    with pytest.raises(ValueError, match=message):
        Collector(load_config(config, [override]), cascade_for(config))


def test_new_tasks_of_the_same_kind_and_the_same_numbers_are_accepted(config):
    same = load_config(config, ["env.split=test", "model.dtype=float32", "engine.options.block_size=32"])
    assert Collector(same, cascade_for(config)).mode == "abort"


def test_a_task_that_the_promise_does_not_cover_is_refused(config):
    unseen = load_config(config, ["env.split=test"]).env.task_names()[0]
    with pytest.raises(ValueError, match=r"has env.depths 4, but the cascade is for \[1\]"):
        Collector(config, cascade_for(config)).groups([unseen, DEEP])
    with Collector(config, cascade_for(config, "pool")) as collector:
        for episodes in (
            lambda: collector.groups(iter([unseen])),
            lambda: collector.play([EpisodeSpec(unseen, 0)]),
        ):
            with pytest.raises(ValueError, match="outside the pool"):
                list(episodes())


def test_a_new_revision_of_a_hub_model_is_refused(config, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    config, cached = load_config(config, ["model.name=some/model"]), tmp_path / "models--some--model"

    def publish(commit):
        tiny_llama().config.save_pretrained(cached / "snapshots" / commit)
        (cached / "refs").mkdir(exist_ok=True)
        (cached / "refs" / "main").write_text(commit)

    publish("a" * 40)
    cascade = cascade_for(config)
    publish("b" * 40)
    with pytest.raises(ValueError, match=r"model\.revision is 'b+', but was 'a+'"):
        Collector(config, cascade)


def test_the_workers_load_the_revision_that_is_named(config, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = tmp_path / "models--some--model"
    for seed, (branch, commit) in enumerate([("main", "a" * 40), ("older", "b" * 40)]):
        for part in (tiny_llama(seed=seed), tiny_tokenizer()):
            part.save_pretrained(cached / "snapshots" / commit)
        (cached / "refs").mkdir(exist_ok=True)
        (cached / "refs" / branch).write_text(commit)
    with Collector(
        load_config(config, ["model.name=some/model", "model.revision=older", *SHORT])
    ) as collector:
        assert collector.conditions["model.revision"] == "b" * 40
        assert_played_by(tiny_llama(seed=1), next(collector.groups(["torch"], 2)).episodes)


def test_the_workers_use_the_tokenizer_the_template_and_the_code_that_are_named(
    config, tmp_path, monkeypatch
):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, tokenizer = tiny_llama(), tiny_tokenizer(special=["<|begin|>", "<|end|>"])
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "model" / "own.py").write_text(OWN_CODE)
    shape = json.loads((stored := tmp_path / "model" / "config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    stored.write_text(json.dumps(shape | {"model_type": "own", "auto_map": classes}))
    named = {"name": str(tmp_path / "model"), "tokenizer": str(tmp_path / "tokenizer")}
    named |= {"chat_template": "Hello. " + CHATML.replace("start", "begin"), "trust_remote_code": True}
    with Collector(load_config(config.model_dump() | {"model": named}, SHORT)) as collector:
        collector.update_weights(model)
        [episode] = next(collector.groups(["torch"], 1)).episodes
    assert episode.token_ids[:8] == tokenizer.encode("Hello. <|begin|>")
    with pytest.raises(ValueError, match=r"model\.tokenizer is .*model\.chat_template is "):
        Collector(collector.config, cascade_for(config))


def test_a_job_that_names_no_environment_is_told_that_it_runs_textcraft(config, tiny_model, caplog):
    Collector(config)
    assert not caplog.text
    Collector(load_config(load_config({"model": {"name": tiny_model}}), ["runtime=local"]))
    assert "has no `env`, so this job runs TextCraft" in caplog.text
