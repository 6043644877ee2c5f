from collections import Counter

import pytest

from doomcut.rollout import Collector, load_config
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.config.files import config_fields, shipped_configs
from support import REPOSITORY


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_loads(name):
    config = load_config(name)
    assert load_config(config) == config


def test_every_setting_is_documented():
    page = (REPOSITORY / "docs" / "configuration.md").read_text()
    assert [key for key, field in config_fields() if field.description and f"`{key}`" not in page] == []


def test_overrides():
    config = load_config(
        "quickstart", ["gate.mode=off", "env.tasks=[slime block,torch]", "model.warm_start=null"]
    )
    assert (config.gate.mode, config.env.tasks, config.model.warm_start) == (
        "off",
        ["slime block", "torch"],
        None,
    )


def test_yaml_as_people_save_it(tmp_path):
    text = "\ufeffmodel:\r\n  name: m\r\ncalibration: {recall: 8e-1}\r\nwandb: {name: 'costs ${price}'}\r\n"
    (tmp_path / "job.yaml").write_bytes(text.encode())
    config = load_config(tmp_path / "job.yaml")
    assert (config.calibration.recall, config.wandb.name) == (0.8, "costs ${price}")


def test_a_long_list_of_tasks_is_read_and_an_oversized_file_is_not(tmp_path):
    path, tasks = tmp_path / "job.yaml", ", ".join(f"t{number}" for number in range(12_000))
    path.write_text(f"model: {{name: m}}\nenv: {{type: gym, id: 'support.envs:Cue-v0', tasks: [{tasks}]}}")
    assert len(load_config(path).env.tasks) == 12_000
    path.write_text("#" * (10**7 + 1))
    with pytest.raises(ValueError, match="has 10,000,001 bytes, and a config may have at most 10,000,000"):
        load_config(path)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("workers.slot=3", r"unknown key workers.slot \(did you mean workers.slots\?\)"),
        ("recall=0.8", r"unknown key recall \(did you mean calibration.recall\?\)"),
        ("env.depth=1", "did you mean env.depths"),
        ("calibration.recall=90", "calibration.recall: Input should be less than 1, not 90"),
        ("workers.count=many", "workers.count: .* not 'many'"),
        ("env.tasks=[slime blok]", "no task 'slime blok'"),
        ("env.type=chess", "textcraft"),
        ("calibration.test_share=0.7", "leave some episodes to fit on"),
        ("episodes", "not of the form key=value"),
        ("env.depths=[1", r"cannot read env.depths=\[1"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(ValueError, match=message):
        load_config("quickstart", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "model is required"),
        ("- 1", "not a list"),
        ("just words", "unknown key"),
        ("seed: 1\nseed: 2", "duplicate key seed"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_config(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("probes.layers=[4]", "has layers 1 to 3, not 4"),
        ("limits.context_tokens=9000", "takes at most 8192"),
        ("gate.mode=abort", "needs a cascade"),
        ("model.name=./no/such/folder", "model.name: cannot load ./no/such/folder"),
    ],
)
def test_a_collector_checks_before_it_loads(tiny_model, override, message):
    with pytest.raises(ValueError, match=message):
        Collector(load_config({"model": {"name": tiny_model}}, [override]))


def test_tasks_are_drawn_as_the_promise_needs():
    def draws(promise, visits):
        return [
            spec.task
            for spec in draw_episodes(load_config("quickstart", [f"calibration.promise={promise}"]), visits)
        ]

    assert set(Counter(draws("new_tasks", range(300))).values()) == {2, 3}
    assert 75 < len(set(draws("pool", range(141)))) < 105  # 89 are expected of independent draws
    assert draws("pool", range(300))[200:] == draws("pool", range(200, 300))
