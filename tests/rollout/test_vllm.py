"""What is particular to vLLM. The tests marked `vllm` run on the real engine."""

import asyncio
import subprocess
import sys

import psutil
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from doomcut.rollout import Collector, StopReason, load_config
from doomcut.rollout.agent.tasks import draw_episodes
from doomcut.rollout.engines.choice import engine_type, start_engine
from doomcut.rollout.engines.vllm.arguments import LoraRoom, engine_arguments
from doomcut.rollout.engines.vllm.engine import check_version, warn_of_busy_gpus
from doomcut.rollout.engines.vllm.reference import agrees, reference_states
from doomcut.rollout.weights.files import Adapter, WeightFiles
from doomcut.rollout.weights.sources import WeightChecker
from doomcut.scripts.commands import pipeline
from support.engines import ON_CPU, TEMPERATURE, assert_matches_plain_pass, churn
from support.envs import gym_config
from support.models import assert_played_by, teacher_forced, tiny_gemma, tiny_llama, with_lora
from support.towers import tiny_qwen35

WARM = f"sampling.temperature={TEMPERATURE}"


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


def test_a_gpu_that_the_job_did_not_ask_for_is_warned_of(monkeypatch, caplog):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert engine_type(vllm_config("m", "engine.device=auto"), "cuda", has_vllm=True) == "vllm"
    assert not caplog.text
    assert engine_type(vllm_config("m"), "cpu", has_vllm=True) == "vllm"
    assert "vLLM takes this machine's GPU" in caplog.text


def test_the_fast_paths_stay_on_and_workers_share_a_gpu_s_memory():
    arguments = engine_arguments(load_config("quickstart"), "m", (1,), share=0.5)
    assert arguments["enable_prefix_caching"]
    assert not {"enforce_eager", "compilation_config", "async_scheduling"} & arguments.keys()
    assert arguments["gpu_memory_utilization"] == 0.45


def test_room_for_adapters_is_made_only_when_asked_for_and_never_shrinks(tmp_path):
    assert "enable_lora" not in engine_arguments(load_config("quickstart"), "m", (), 1.0)
    arguments = engine_arguments(load_config("quickstart", ["engine.lora_rank=20"]), "m", (), 1.0)
    assert (arguments["enable_lora"], arguments["max_lora_rank"]) == (True, 32)
    with_lora(tiny_llama(), rank_pattern={"v_proj": 9}).save_pretrained(tmp_path)
    assert LoraRoom().holding(Adapter(tmp_path)) == LoraRoom(16)
    assert LoraRoom(64, head=True).holding(Adapter(tmp_path)) == LoraRoom(64, head=True)
    with pytest.raises(ValueError, match="up to the rank 512, not 513"):
        LoraRoom.of(513)


def test_a_busy_gpu_is_warned_of(caplog):
    warn_of_busy_gpus([[72 * 2**30, 79 * 2**30], None])
    assert not caplog.text
    warn_of_busy_gpus([[72 * 2**30, 79 * 2**30], [72 * 2**30, 30 * 2**30]])
    assert "had 30.0 GiB free, and engine.gpu_memory asks for 72.0" in caplog.text


@pytest.mark.parametrize("make", [tiny_llama, lambda: tiny_llama("qwen2"), tiny_gemma])
@pytest.mark.parametrize("layer", [1, 2, 3])
def test_transformers_tells_a_layer_from_its_neighbours_and_from_another_token(make, layer, tmp_path):
    make().bfloat16().save_pretrained(tmp_path)
    prompt = list(range(3, 17))
    reference = reference_states(vllm_config("m"), str(tmp_path), prompt, layer)
    states = teacher_forced(make(), prompt)[1]
    assert [agrees(state, reference, layer) for state in states[:, -1]] == [n == layer for n in range(4)]
    assert not agrees(states[layer, -2], reference, layer)
    assert reference_states(vllm_config("m", load_format="dummy"), str(tmp_path), prompt, layer) is None


@pytest.mark.slow
def test_an_engine_s_processes_end_when_their_owner_is_killed():
    rank = "from doomcut.rollout.engines.vllm.extension import end_with; end_with(int(sys.argv[1])); print()"
    start = "import os, subprocess, sys, time; {}; time.sleep(600)".format
    core = start(f"subprocess.Popen([sys.executable, '-uc', {start(rank)!r}, sys.argv[1]])")
    owner = start(f"subprocess.Popen([sys.executable, '-c', {core!r}, str(os.getpid())])")
    with psutil.Popen([sys.executable, "-c", owner], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        started = process.children(recursive=True)
        assert len(psutil.wait_procs(started, timeout=1.5)[1]) == 2
        process.kill()
        assert process.stdout.read() == b""  # it closes once all three have ended


@pytest.mark.vllm
def test_the_ipc_sender_waits_for_no_other_rank(monkeypatch):
    import torch.distributed as ranks

    from doomcut.rollout.runtime.weight_transfer import IPCTrainerWeightTransferEngine, SoleSender

    monkeypatch.setattr(ranks, "is_initialized", lambda: True)
    monkeypatch.setattr(ranks, "get_world_size", lambda: 2)
    monkeypatch.setattr(ranks, "barrier", lambda: pytest.fail("it waits"))
    monkeypatch.setattr("torch.cuda.ipc_collect", lambda: None)
    with pytest.raises(pytest.fail.Exception, match="it waits"):
        IPCTrainerWeightTransferEngine._post_send_sync()
    SoleSender._post_send_sync()
    assert SoleSender._all_gather_and_merge_handles(None, [{"gpu": ()}]) == [{"gpu": ()}]


@pytest.mark.vllm
def test_a_model_that_cannot_be_tapped_is_refused_at_start_up(tmp_path):
    size = {"n_embd": 64, "n_head": 2, "n_layer": 2, "vocab_size": 300}
    shape = AutoConfig.for_model("gpt2", **size, activation_function="relu", eos_token_id=1, bos_token_id=1)
    AutoModelForCausalLM.from_config(shape).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"GPT2LMHeadModel does not give out its hidden states.*observer"):
        asyncio.run(start_engine(vllm_config(str(tmp_path)), str(tmp_path), (1,), 1.0))


def play(config, layers, adapter=None):
    """Some turns on a new engine, and its description."""

    async def turns():
        engine, _, _ = await start_engine(config, config.model.name, layers, 1.0)
        try:
            if adapter:
                first = engine.llm
                await engine.load_weights(WeightFiles(config.model.name, str(adapter)))
                assert engine.llm is first
            return await churn(engine, 4, layers, longest_prompt=20), await engine.describe()
        finally:
            engine.close()

    return asyncio.run(turns())


@pytest.mark.long
@pytest.mark.vllm
def test_the_tap_and_an_adapter_hold_under_tensor_parallelism(tmp_path):
    tiny_llama("qwen2").save_pretrained(tmp_path)
    (adapted := with_lora(tiny_llama("qwen2"))).save_pretrained(tmp_path / "adapter")
    config = vllm_config(str(tmp_path), "workers.tensor_parallel=2", "engine.lora_rank=4", WARM)
    turns, description = play(config, (1, 3), tmp_path / "adapter")
    assert_matches_plain_pass(adapted, turns, (1, 3))
    assert description["prefill_tokens"] == 4096  # what LLM() gets on a CPU; an embedded engine gets 2,048


@pytest.mark.vllm
@pytest.mark.parametrize("family", [pytest.param("qwen2", marks=pytest.mark.long), "qwen3"])
def test_the_tap_holds_compiled_from_a_cold_and_a_warm_cache(family, tmp_path, monkeypatch):
    """vLLM caches the kernels of Qwen2, on its Transformers backend, and the graph of Qwen3.

    Llama takes the same backend as Qwen2, and `test_doctor_vllm.py` compiles it from both caches.
    """
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("DOOMCUT_VLLM_CPU", "piecewise")
    tiny_llama(family).save_pretrained(tmp_path)
    cache = tmp_path / "cache" / "torch_compile_cache"
    written = []
    folders = []
    for _ in ("cold", "warm"):
        config = vllm_config(str(tmp_path), WARM, enforce_eager=False, max_num_batched_tokens=48)
        turns, description = play(config, (1, 2, 3))
        assert description["graph_mode"] == "compiled"
        assert_matches_plain_pass(tiny_llama(family), turns, (1, 2, 3))
        kernels = cache.glob("**/inductor_cache/**/*.so")
        written.append({path: path.stat().st_mtime_ns for path in kernels})
        folders.append(set(cache.glob("**/inductor_cache")))
    assert written[0]
    assert folders[1] == folders[0]
    # On some processors, Inductor builds a few kernels again under other flags, beside the cached ones.
    assert written[0].items() <= written[1].items()


@pytest.mark.vllm
def test_a_checkpoint_with_a_vision_tower_plays_text_and_takes_an_adapter(tmp_path):
    tiny_gemma().save_pretrained(tmp_path)
    adapted = with_lora(tiny_gemma(), target_modules=r".*language_model.*_proj")
    adapted.save_pretrained(tmp_path / "adapter")
    turns, _ = play(vllm_config(str(tmp_path), "engine.lora_rank=4", WARM), (), tmp_path / "adapter")
    assert_matches_plain_pass(adapted, turns, ())


@pytest.mark.vllm
def test_qwen3_5_is_trained_with_or_without_its_vision_tower(tmp_path):
    def made(seed):
        return tiny_qwen35(seed, ties=True)

    def text(seed):
        made(seed).save_pretrained(tmp_path / f"whole{seed}")
        return AutoModelForCausalLM.from_pretrained(tmp_path / f"whole{seed}")

    made(0).save_pretrained(start := str(tmp_path / "start"))
    config = vllm_config(start, "engine.lora_rank=4", WARM, enable_prefix_caching=False)
    adapted = [with_lora(model, target_modules=["q_proj", "up_proj"]) for model in (made(0), text(0))]

    async def train():
        engine, _, _ = await start_engine(config, start, (1, 3), 1.0)
        try:
            for number, model in enumerate([made(1), text(2), *adapted]):
                (scratch := tmp_path / str(number)).mkdir()
                folder, is_adapter = WeightChecker(start).folder(model, scratch)
                await engine.load_weights(WeightFiles(*[start] * is_adapter, str(folder)))
                assert_matches_plain_pass(model, await churn(engine, 2, (1, 3), longest_prompt=8), (1, 3))
        finally:
            engine.close()

    asyncio.run(train())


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
    with Collector(load_config(config, ["engine.lora_rank=4"])) as collector:
        for version in (1, 3):
            collector.update_weights(tiny_llama(seed=version))
            assert collector.plan.weights.transferred
            episodes = list(collector.play(draw_episodes(config, range(2))))
            assert {(episode.worker, episode.policy_version) for episode in episodes} == {
                (0, version),
                (1, version),
            }
            assert_played_by(tiny_llama(seed=version), episodes)
            collector.update_weights(adapted := with_lora(tiny_llama()))
            assert_played_by(adapted, collector.play(draw_episodes(config, range(2))))
