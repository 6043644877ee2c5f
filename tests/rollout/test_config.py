import json
import re
from collections import Counter

import pytest
from omegaconf import OmegaConf
from pydantic import BaseModel

from doomcut.rollout import Collector, load_config
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.config.files import config_fields, flatten, shipped_configs
from doomcut.rollout.config.reading import kinds_of
from doomcut.rollout.gating.settings import Settings
from doomcut.rollout.storage.runs import read_manifest
from support import REPOSITORY


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_loads(name):
    config = load_config(name)
    assert load_config(config) == config


def test_every_setting_is_documented():
    page = (REPOSITORY / "docs" / "reference" / "settings.md").read_text()
    settings = [(key, field) for key, field in config_fields() if BaseModel not in kinds_of(key)]
    assert [key for key, field in settings if not field.description] == []
    assert [key for key, _ in settings if f"| `{key}` |" not in page] == []
    assert [name for name in shipped_configs() if not re.search(rf"\| `{name}` \| \w", page)] == []


def test_a_setting_that_the_gate_also_takes_has_its_default_and_limits():
    twins = [(key.rpartition(".")[2], field) for key, field in config_fields()]
    twins = [(name, field) for name, field in twins if name in Settings.model_fields and name != "mode"]
    assert len(twins) >= 13
    for name, field in twins:
        assert field.metadata == Settings.model_fields[name].metadata, name
        assert field.default == Settings.model_fields[name].default


def test_a_stored_config_with_removed_settings_loads():
    run = REPOSITORY / "tests" / "stored" / "ac65938" / "jobs" / "both"
    stored = flatten(json.loads((run / "run.json").read_text())["config"])
    migrated = flatten(load_config(read_manifest(run).config).model_dump(mode="json"))
    assert stored.keys() - migrated.keys() == {
        "probes.auditor",
        "training.estimator",
        "training.skip_tasks",
        "training.stop_successes",
    }
    assert {key: value for key, value in migrated.items() if value != stored.get(key, ...)} == {
        "probes.scorer": "auto",
        "training.choose_tasks": True,
        "training.log_all": False,
    }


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
        ("env.id=a:B", "env.id .it is for another env.type than textcraft"),
        ("env.depth=1", "did you mean env.depths"),
        ("calibration.recall=90", "calibration.recall: Input should be less than 1, not 90"),
        ("workers.count=many", "workers.count: .* not 'many'"),
        ("env.tasks=[slime blok]", "no task 'slime blok'"),
        ("env.type=chess", "textcraft"),
        ("calibration.test_share=0.7", "leave some episodes to fit on"),
        ("episodes", "not of the form key=value"),
        ("training.estimator=drop", "training: the setting `estimator` has been removed.*Leave it out"),
        ("probes.scorer=both", "probes: the scorer `both` has been removed. Leave probes.scorer out"),
        ("probes.scorer=probe", "the scorer `probe` has been removed"),
        ("probes.scorer=auditor", "untrained judge .* has been removed.*--judge MODEL"),
        ("probes.auditor=some/model", "untrained judge .* has been removed"),
        ("probes.scorer=best", "probes.scorer: Input should be 'auto', .*'combined'"),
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


GYM = {"model": {"name": "m"}, "env": {"type": "gym", "id": "support.envs:Cue-v0"}}
GYM_FILE = "model: {name: m}\nenv:\n  type: gym\n  id: support.envs:Cue-v0\n"


@pytest.fixture
def from_file(tmp_path):
    def load(text, *overrides):
        (tmp_path / "job.yaml").write_text(GYM_FILE + text)
        return load_config(tmp_path / "job.yaml", overrides)

    return load


def test_text_is_what_was_typed_and_free_form_values_keep_their_types(from_file):
    names = ["007", "1.10", "1.1", "12:30", "1e3", "0x1F", "1_000", "no", "null", "2024-01-05", "="]
    typed = f"[{', '.join(names)}]"
    assert load_config(GYM, [f"env.tasks={typed}"]).env.tasks == names
    config = from_file(
        f"  tasks: &names {typed}\n  examples: [[010, yes]]\n"
        "  kwargs: {id: [007, 1.10, 1e3, no, 2024-01-05]}\n"
        "wandb: {name: 1.10, project: on}\nengine: {options: {swap: 4, eager: true, none: null}}",
        "model.revision=0123e45",
    )
    assert (config.env.tasks, config.env.examples) == (names, [("010", "yes")])
    assert (config.wandb.name, config.wandb.project, config.model.revision) == ("1.10", "on", "0123e45")
    assert config.env.kwargs == {"id": [7, 1.1, 1000.0, False, "2024-01-05"]}
    assert config.engine.options == {"swap": 4, "eager": True, "none": None}
    assert load_config(config) == config


@pytest.mark.parametrize(
    "text",
    [
        *(
            "Pick #1",
            "#1 first",
            "Answer: yes",
            "{format}",
            "{format} Be brief",
            "[INST] go",
            "- a list",
            "no",
        ),
        *("* star", "@you", "50% of $x", "'Hi' she said", "'Hi' #1", "a=b", "One.\n\n  Two.", "???", ""),
        *(r"Solve ${\frac{1}{2}}$", "echo ${HOME", "${a.b}", r"\${x}", "!now", "&c"),
    ],
)
def test_a_prompt_is_kept_whole_from_every_source(from_file, text):
    configs = [
        load_config(GYM, [f"env.instructions={text}"]),
        load_config(GYM, [f"env.instructions={json.dumps(text)}"]),
        load_config(GYM | {"env.instructions": text}),
        from_file(f"  instructions: {json.dumps(text)}"),
    ]
    assert [each.env.instructions for each in (*configs, load_config(configs[0]))] == [text] * 5


@pytest.mark.parametrize(
    ("overrides", "key", "value"),
    [
        (["env.tasks=12"], "env.tasks", 12),
        (["env.tasks=1e3"], "env.tasks", 1000),
        (["env.reminder=|\n  a\n  b\n"], "env.reminder", "a\nb\n"),
        (["env.tasks=[a,b]", "env.tasks[1]=007", "env.tasks.0=Pick #1"], "env.tasks", ["Pick #1", "007"]),
        (["wandb.name=x", "wandb.name=null"], "wandb.name", None),
        (["wandb.name=x", "wandb.name="], "wandb.name", None),
        (["wandb.name='null'"], "wandb.name", "null"),
        (["limits.retries=7", "limits={turns: 3}"], "limits.retries", 7),
        (["env.kwargs={a: 1}", "env.kwargs={b: 2}"], "env.kwargs.a", 1),
        (["env.kwargs.a.b=1e-3"], "env.kwargs.a.b", 0.001),
        ([r"env.kwargs.a\=b=off"], "env.kwargs.a=b", False),
        (["env.kwargs.hint=Pick #1"], "env.kwargs.hint", "Pick #1"),
        (["env.kwargs.colour=#fff"], "env.kwargs.colour", "#fff"),
        (["env.kwargs.hint='a #1'"], "env.kwargs.hint", "a #1"),
    ],
)
def test_the_forms_of_an_override(overrides, key, value):
    assert flatten(load_config(GYM, overrides).model_dump())[key] == value


def test_text_that_yaml_takes_for_something_else_is_pointed_out(from_file, caplog):
    assert from_file("  instructions: Pick one # of them").env.instructions == "Pick one"
    assert not caplog.text
    from_file("  instructions: Pïck #1")
    assert (
        "env.instructions: ' #1' is read as a comment. If it is text, put the value in quotes" in caplog.text
    )
    for text in ("{format}", "{{ x }}"):
        with pytest.raises(ValueError, match="in quotes"):
            from_file(f"  instructions: {text}")


def test_what_is_commented_out_takes_its_default(from_file):
    blank = (
        "  kwargs:\n    # size: 3\n  examples:\n    # - [a, b]\nlimits:\n  # turns: 5\nengine:\n  options:\n"
    )
    assert from_file(blank) == load_config(GYM)
    assert from_file(blank, "limits.turns=4").limits.turns == 4
    assert not load_config({"model": {"name": "m"}, "env": None}).env_given
    for text, message in (("  tasks:\n", "must be a list of names"), ("limitz:\n", "did you mean limits")):
        with pytest.raises(ValueError, match=message):
            from_file(text)


def test_a_flat_key_goes_into_its_section(from_file):
    config = from_file(
        "  kwargs: {a.b: 1}\n  kwargs.size: 3\nenv.tasks: [007]\nlimits.turns: 5\nlimits: {retries: 0}\n"
        "gate:\ngate.timeout: 2"
    )
    assert (config.limits.turns, config.limits.retries, config.gate.timeout) == (5, 0, 2)
    assert (config.env.kwargs, config.env.tasks) == ({"a.b": 1, "size": 3}, ["007"])
    with pytest.raises(ValueError, match=r"duplicate key limits\.turns"):
        from_file("limits.turns: 5\nlimits: {turns: 6}")
    with pytest.raises(ValueError, match=r"unknown key limits\.turn \(did you mean limits\.turns\?\)"):
        from_file("limits.turn: 5")


def test_aliases_are_expanded_up_to_a_limit(from_file):
    shared = "  kwargs: {a: &a {x: 1, y: 2}, b: &b {<<: *a, x: 3}, c: *b}"
    assert from_file(shared).env.kwargs["c"] == {"x": 3, "y": 2}
    levels = "".join(f"    l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 10}]\n" for n in range(9))
    for text, message in (
        (f"  kwargs:\n    l0: &l0 x\n{levels}", "more than 200,000 keys and values"),
        ("  kwargs: &self {a: *self}", "holds itself"),
        ("  kwargs: {a: 1, a: 2}", "duplicate key a at line 5"),
    ):
        with pytest.raises(ValueError, match=message):
            from_file(text)


def test_a_mapping_is_left_as_it_was_and_holds_plain_values():
    source = GYM | {"limits": OmegaConf.create({"turns": 2})}
    assert load_config(source, ["env.kwargs.a=1"]).limits.turns == 2
    assert "kwargs" not in GYM["env"]
    with pytest.raises(ValueError, match=r"env\.kwargs\.a: a config is stored as JSON"):
        load_config(GYM | {"env.kwargs": {"a": object()}})
