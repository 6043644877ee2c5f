"""A collector refuses what its cascade's promise does not cover."""

import pytest
from huggingface_hub import constants

from doomcut.rollout import Collector, EpisodeSpec, load_config
from support.gates import flags_from
from support.models import tiny_llama

DEEP = "polished granite stairs"


@pytest.fixture
def config(tiny_model):
    return load_config(
        {"model": {"name": tiny_model}, "env": {"depths": [1], "split": "train"}, "runtime": "local"}
    )


def cascade_for(config, promise="new_tasks"):
    conditions = {
        k: v for k, v in Collector(config).conditions.items() if promise == "pool" or k != "env.tasks"
    }
    return flags_from(1).controller.cascade.model_copy(update={"conditions": conditions, "promise": promise})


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
