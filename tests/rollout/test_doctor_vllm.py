"""Doctor on the real vLLM, compiled. Each start takes a minute, so `kill`, `speed` and `adapter` stay out."""

import json

import pytest
import yaml

from support.commands import invoke
from support.engines import ON_CPU
from support.envs import gym_config


@pytest.mark.long
@pytest.mark.vllm
def test_the_compiled_tap_on_llama_holds_from_a_cold_and_a_warm_cache(tiny_model, tmp_path):
    options = ON_CPU | {"enforce_eager": False, "max_num_batched_tokens": 64}
    job = gym_config(
        tiny_model, "Cue-v0", ["a"], engine={"type": "vllm", "device": "cpu", "options": options}
    )
    (tmp_path / "job.yaml").write_text(yaml.dump(job))
    only = "--only=compiler,cold-tap,cold-logprobs,warm-tap,warm-logprobs,episodes,sleep,update"
    out = tmp_path / "doctor.json"
    invoke("doctor", tmp_path / "job.yaml", "limits.context_tokens=512", only, "--out", out, "--timeout=900")
    lines = {check["check"]: check["lines"][0] for check in json.loads(out.read_text())["checks"]}
    assert [line["status"] for line in lines.values()] == ["pass"] * 12
    for start in ("cold", "warm"):
        assert lines[f"{start}-start"]["facts"]["workers"][0]["graph_mode"] == "compiled"
        facts = lines[f"{start}-requests"]["facts"]
        assert min(facts["requests"]["chunked"], facts["prefix_hits"], facts["preempted"]) > 0
