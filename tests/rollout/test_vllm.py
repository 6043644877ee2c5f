"""What is particular to vLLM. The tests marked `vllm` run on the real engine."""

import asyncio

import psutil
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from doomcut.rollout import Collector, StopReason, load_config
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.engines.choice import engine_type, start_engine
from doomcut.rollout.engines.vllm.engine import check_version, engine_arguments
from doomcut.scripts.commands import pipeline
from support.engines import ON_CPU, TEMPERATURE, assert_matches_plain_pass, churn
from support.envs import gym_config
from support.models import assert_played_by, tiny_llama


def vllm_config(model, *overrides, **arguments):
    engine = {"type": "vllm", "device": "cpu", "options": ON_CPU | arguments}
    source = gym_config(model, "Cue-v0", [f"task {number}" for number in range(300)], engine=engine)
    return load_config(source, ["limits.context_tokens=512", "runtime=ray", *overrides])


@pytest.mark.parametrize(
    ("device", "has_vllm", "kind"),
    [("cuda", True, "vllm"), ("cuda", False, "transformers"), ("cpu", True, "transformers")],
)
def test_auto_takes_vllm_where_it_and_a_gpu_exist(device, has_vllm, kind):
    assert engine_type(load_config("quickstart"), device, has_vllm) == kind


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="need vLLM, but a worker has no vLLM"):
        engine_type(load_config("quickstart", ["workers.tensor_parallel=2"]), "cuda", has_vllm=False)
    with pytest.raises(ValueError, match=r"works with vLLM 0\.35, not 0\.350\.1.*observer"):
        check_version("0.350.1")
    with pytest.raises(ValueError, match=r"engine\.options\.logprobs_mode cannot be set"):
        engine_arguments(vllm_config("m", logprobs_mode="raw_logprobs"), "m", (1,), 1.0)


def test_the_fast_paths_stay_on_and_workers_share_a_gpu_s_memory():
    arguments = engine_arguments(load_config("quickstart"), "m", (1,), share=0.5)
    assert arguments["enable_prefix_caching"]
    assert not {"enforce_eager", "compilation_config", "async_scheduling"} & arguments.keys()
    assert arguments["gpu_memory_utilization"] == 0.45


@pytest.mark.vllm
def test_a_model_that_cannot_be_tapped_is_refused_at_start_up(tmp_path):
    size = {"n_embd": 64, "n_head": 2, "n_layer": 2, "vocab_size": 300}
    shape = AutoConfig.for_model("gpt2", **size, activation_function="relu", eos_token_id=1, bos_token_id=1)
    AutoModelForCausalLM.from_config(shape).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"GPT2LMHeadModel does not give out its hidden states.*observer"):
        asyncio.run(start_engine(vllm_config(str(tmp_path)), str(tmp_path), (1,), 1.0))


@pytest.mark.vllm
@pytest.mark.parametrize(("family", "ranks", "eager"), [("qwen2", 2, True), ("qwen3", 1, False)])
def test_the_tap_holds_under_tensor_parallelism_and_compilation(family, ranks, eager, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    tiny_llama(family).save_pretrained(tmp_path)
    overrides = f"workers.tensor_parallel={ranks}", f"sampling.temperature={TEMPERATURE}"

    async def play():
        config = vllm_config(str(tmp_path), *overrides, enforce_eager=eager)
        engine, _, _ = await start_engine(config, str(tmp_path), (1, 3), 1.0)
        try:
            assert bool(engine.llm.vllm_config.compilation_config.mode) != eager
            return await churn(engine, 4, (1, 3), longest_prompt=20)
        finally:
            engine.close()

    assert_matches_plain_pass(tiny_llama(family), asyncio.run(play()), (1, 3))


@pytest.mark.vllm
def test_actors_on_vllm_abort_by_a_cascade_from_transformers_and_take_new_weights(
    ray_cluster, tiny_model, tmp_path
):
    small = "episodes=1", "calibration.episodes=300", "wandb.mode=disabled"
    pipeline.run(vllm_config(tiny_model, "engine.type=transformers", *small), tmp_path)
    config = vllm_config(tiny_model, "gate.timeout=60")
    before = set(psutil.Process().children(recursive=True))
    with Collector(config, tmp_path / "cascade.json") as collector:
        assert collector.workers[0].engine == "vllm"
        episodes = list(collector.play(draw_episodes(config, range(300, 340))))
        assert_played_by(tiny_llama(), episodes)
        reasons = [episode.stop_reason for episode in episodes]
        assert reasons.count(StopReason.ABORTED) > 12
        assert reasons.count(StopReason.SUCCEEDED) > 8

        collector.sleep()
        collector.update_weights(tiny_llama(seed=1).state_dict())
        collector.wake()
        assert_played_by(tiny_llama(seed=1), collector.play(draw_episodes(config, range(4))))

        started = set(psutil.Process().children(recursive=True)) - before
        cores = [process for process in started if "EngineCor" in process.name()]
        assert len(cores) == 1
        ends = {
            end.ip
            for process in started
            for c in process.net_connections()
            for end in (c.laddr, c.raddr)
            if end
        }
        assert {ip.removeprefix("::ffff:") for ip in ends} <= {"127.0.0.1", "::1"}
    assert all(
        process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(cores, timeout=20)[1]
    )


@pytest.mark.vllm
def test_weights_go_through_vllm_s_nccl_protocol_to_every_worker(ray_cluster, tiny_model, monkeypatch):
    from doomcut_vllm_cpu import wire

    wire.install(monkeypatch.setattr)
    config = vllm_config(tiny_model, "engine.weight_transfer=nccl", "workers.count=2", "gate.mode=off")
    with Collector(config) as collector:
        for version in (1, 2):
            collector.update_weights(tiny_llama(seed=version))
            assert collector._plan.weights.transferred
            episodes = list(collector.play(draw_episodes(config, range(2))))
            assert {(episode.worker, episode.policy_version) for episode in episodes} == {
                (0, version),
                (1, version),
            }
            assert_played_by(tiny_llama(seed=version), episodes)
