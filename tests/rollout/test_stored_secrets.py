"""Keys in a job's settings stay out of what it stores, and a new key is no change."""

import json

import pytest

from doomcut.calibration import Cascade
from doomcut.rollout import Collector, EpisodeSpec, StopReason, load_config
from doomcut.rollout.config.files import flatten
from doomcut.rollout.storage.runs import Manifest, RunStore, read_manifest
from support.episodes import make_episode
from support.gates import flags_from

OLD = "0ldK3y" * 4
NEW = "n3wK3y" * 4


@pytest.fixture
def job(tiny_model, monkeypatch):
    """Only the variable shows that the path of `hook` holds a key."""

    def make(key, level=1):
        monkeypatch.setenv("SEARCH_KEY", key)
        kwargs = {
            "api_key": f"a{key[:9]}",
            "search": f"https://me:{key[:9]}@search.invalid/?token={key[:9]}&level={level}",
            "hook": f"https://hook.invalid/{key}/post",
        }
        env = {"type": "gym", "id": "secret_santa:Game", "kwargs": kwargs}
        return load_config({"model": {"name": tiny_model}, "env": env, "runtime": "local"})

    return make


def manifest_of(config):
    settings = config.model_dump(mode="json")
    return Manifest(phase="collect", mode="shadow", conditions=Collector(config).conditions, config=settings)


def unmasked_conditions(config):
    """As the release before stored them."""
    return Collector(config).conditions | flatten(config.env.kwargs, prefix="env.kwargs.")


@pytest.mark.parametrize("stored_with_keys", [False, True])
def test_a_run_holds_no_key_and_resumes_with_a_new_one(job, tmp_path, stored_with_keys):
    config = job(OLD)
    file = tmp_path / "run.json"
    with RunStore(tmp_path, manifest_of(config)) as run:
        run.append(make_episode(EpisodeSpec("0", 0), StopReason.ERROR))
    assert OLD[:9] not in file.read_text()
    assert load_config(read_manifest(tmp_path).config).env.id == "secret_santa:Game"
    if stored_with_keys:
        keys = {"config": config.model_dump(mode="json"), "conditions": unmasked_conditions(config)}
        file.write_text(json.dumps(json.loads(file.read_text()) | keys))

    refusal = r"level=2', but was '[^']*level=1'"
    with (
        pytest.raises(ValueError, match=refusal),
        RunStore(tmp_path, manifest_of(job(NEW, level=2)), resume=True),
    ):
        pass
    with RunStore(tmp_path, manifest_of(job(NEW)), resume=True):
        assert "K3y" not in file.read_text()


def test_an_earlier_cascade_takes_a_new_key_and_its_copy_holds_none(job, tmp_path):
    earlier = flags_from(1).cascade.model_copy(update={"conditions": unmasked_conditions(job(OLD))})
    Collector(job(OLD), earlier).cascade.save(tmp_path / "copy.json")
    assert "K3y" not in (tmp_path / "copy.json").read_text()
    copy = Cascade.load(tmp_path / "copy.json")
    assert copy.digest == earlier.digest
    for cascade in (earlier, copy):
        assert Collector(job(NEW), cascade).mode == "abort"
        with pytest.raises(ValueError, match=r"env\.kwargs\.search is"):
            Collector(job(NEW, level=2), cascade)
