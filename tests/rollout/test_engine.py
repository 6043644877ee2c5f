"""What is particular to the transformers engine. test_contract.py has what every engine must do."""

import asyncio

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from doomcut.rollout import Collector, load_config
from doomcut.rollout.config import EngineConfig, SamplingConfig
from doomcut.rollout.engines.hf import attention
from doomcut.rollout.engines.hf import engine as transformers_engine
from doomcut.rollout.engines.hf.attention import avoid_cudnn
from doomcut.rollout.engines.hf.engine import TransformersEngine, load_model
from doomcut.rollout.engines.hf.low_rank import set_adapter
from doomcut.rollout.engines.hf.sampler import log_distribution, sample
from doomcut.rollout.weights.files import Adapter, WeightFiles
from support.engines import TEMPERATURE, ask, assert_matches_plain_pass, churn
from support.envs import gym_config
from support.models import SMOLLM, tiny_llama, with_lora

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()


def engine_for(model, slots=6, step_tokens=2048):
    return TransformersEngine(
        model, slots, SamplingConfig(temperature=TEMPERATURE), EngineConfig(step_tokens=step_tokens)
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "changes", "step_tokens", "band_rows"),
    [
        ("llama", {}, 2048, 4),
        ("llama", {}, 19, 6),  # chunked prefill, and one band of rows as on a GPU
        ("qwen2", {}, 64, 1),
        ("qwen3", {}, 64, 4),
        ("mistral", {"sliding_window": 11}, 64, 4),
    ],
)
def test_tap_and_logprobs_match_a_plain_pass_under_churn(family, changes, step_tokens, band_rows, device):
    engine = engine_for(tiny_llama(family, **changes).to(device), step_tokens=step_tokens)
    engine.runner.band_rows = band_rows
    turns = asyncio.run(churn(engine, 24, (1, 2, 3), longest_prompt=300))
    assert len(turns) > 45
    assert {generation.cut_off for _, generation in turns} == {True, False}
    assert_matches_plain_pass(tiny_llama(family, **changes).to(device), turns, (1, 2, 3))
    assert engine.requests_held == 0
    assert not engine.scheduler.sequences


def test_smollm2_matches_a_plain_pass():
    engine = engine_for(load_model(SMOLLM, "cpu"), slots=4, step_tokens=48)
    turns = asyncio.run(churn(engine, 8, (1, 15, 30), longest_prompt=20))
    assert len(turns) == 15
    assert_matches_plain_pass(load_model(SMOLLM, "cpu"), turns, (1, 15, 30))


def test_later_turns_and_shared_prefixes_are_not_computed_again():
    async def play():
        engine, prompt = engine_for(tiny_llama()), list(range(100))
        group = await asyncio.gather(*(ask(engine, f"e{n}", prompt, seed=n) for n in range(4)))
        assert [generation.prefilled_tokens for generation in group] == [100, 1, 1, 1]
        second = await ask(engine, "e0", [*prompt, *group[0].token_ids, 5, 6, 7])
        assert second.prefilled_tokens == 4  # the new tokens, and the last one sampled
        for number in range(4):
            engine.release(f"e{number}")
        assert (await ask(engine, "late", prompt[:60] + [9] * 10)).prefilled_tokens == 10

    asyncio.run(play())


def test_logits_are_computed_for_sampled_positions_alone():
    model, rows = tiny_llama(), []
    engine = engine_for(model, step_tokens=30)
    model.lm_head.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[1]))
    generation = asyncio.run(ask(engine, "e", range(100)))
    assert sum(rows) == len(generation.token_ids)


def test_a_reply_does_not_depend_on_its_batch():
    async def replies(count):
        engine = engine_for(tiny_llama())
        calls = (ask(engine, f"e{n}", range(n, 20 + 3 * n), 12, n, frozenset()) for n in range(count))
        return [generation.token_ids for generation in await asyncio.gather(*calls)]

    assert asyncio.run(replies(1))[0] == asyncio.run(replies(6))[0]


def test_a_short_request_does_not_wait_for_a_long_one_and_release_ends_that():
    async def play():
        engine = engine_for(tiny_llama(), slots=2)
        long = asyncio.ensure_future(ask(engine, "long", [1, 2], 5000, stop=frozenset()))
        for number in range(3):
            await ask(engine, f"short{number}", [3, 4])
            engine.release(f"short{number}")
        assert not long.done()
        engine.release("long")
        with pytest.raises(asyncio.CancelledError):
            await long
        assert engine.requests_held == 0

    asyncio.run(play())


def test_a_failed_pass_fails_its_requests_and_the_engine_goes_on():
    async def play():
        engine = engine_for(tiny_llama())
        before = await ask(engine, "a", range(20))
        with pytest.raises(IndexError):
            await ask(engine, "b", [10**6])
        assert (await ask(engine, "a", range(20))).token_ids == before.token_ids

    asyncio.run(play())


def short_of_memory(engine, cells):
    """Its cache fails as torch's allocator does, past this many rows times tokens."""

    def allocate(_module, _arguments, named):
        if engine.scheduler.rows * named["packed"].length > engine.cells:
            torch.empty(2**60, dtype=torch.uint8)

    engine.cells = cells
    engine.runner.model.register_forward_pre_hook(allocate, with_kwargs=True)
    return engine


def test_out_of_memory_it_sheds_load_loses_no_reply_and_grows_back(monkeypatch):
    async def replies(engine):
        async def one(number):
            generation = await ask(engine, f"e{number}", range(number, 30), 40, number, frozenset(), (2,))
            engine.release(f"e{number}")
            return list(range(number, 30)), generation

        return await asyncio.gather(*map(one, range(8)))

    engine = short_of_memory(engine_for(tiny_llama(), slots=8), cells=8 * 33)
    crowded, free = (asyncio.run(replies(each)) for each in (engine, engine_for(tiny_llama(), slots=8)))
    assert engine.scheduler.rows == 2
    assert [reply.token_ids for _, reply in crowded] == [reply.token_ids for _, reply in free]
    assert_matches_plain_pass(tiny_llama(), crowded, (2,))

    monkeypatch.setattr(transformers_engine, "PASSES_TO_REGROW", 7)
    assert_matches_plain_pass(tiny_llama(), asyncio.run(replies(engine)), (2,))  # it tries, and sheds again
    assert engine.scheduler.rows < 8
    engine.cells = 10**6
    regrown = asyncio.run(replies(engine))
    assert engine.scheduler.rows == 8
    assert [reply.token_ids for _, reply in regrown] == [reply.token_ids for _, reply in free]


def test_an_episode_that_cannot_fit_alone_fails_alone():
    async def play():
        engine = short_of_memory(engine_for(tiny_llama(), slots=4), cells=100)
        long, short = (asyncio.ensure_future(ask(engine, str(size), range(size))) for size in (200, 10))
        with pytest.raises(MemoryError, match="even alone"):
            await long
        assert (await short).token_ids
        assert engine.scheduler.rows == 4

    asyncio.run(play())


def test_a_model_that_would_be_computed_wrongly_is_refused():
    with pytest.raises(ValueError, match="cannot run Gemma2ForCausalLM: it uses attn_logit_softcapping"):
        engine_for(tiny_llama("gemma2"))


def test_the_distribution_is_that_of_transformers_own_warpers():
    logits = expected = torch.randn(5, 50, generator=torch.Generator().manual_seed(0)) * 3
    for warper in (TemperatureLogitsWarper(0.6), TopKLogitsWarper(9), TopPLogitsWarper(0.8)):
        expected = warper(None, expected)
    actual = log_distribution(logits, SamplingConfig(temperature=0.6, top_k=9, top_p=0.8))
    torch.testing.assert_close(actual, expected.log_softmax(-1))


def test_tokens_are_drawn_as_often_as_their_logprobs_say():
    logits = torch.tensor([[-9.0, 0.0, 1.0, 2.0, -5.0]]).expand(1000, -1)
    tokens, logprobs = sample(logits, np.arange(1000) / 1000, SamplingConfig(temperature=2, top_k=3))
    assert set(tokens) == {1, 2, 3}
    assert np.bincount(tokens)[tokens] / 1000 == pytest.approx(np.exp(logprobs), abs=2e-3)


def test_a_young_adapter_acts_in_bfloat16_exactly_as_in_the_trainer(tmp_path):
    adapted, ids = with_lora(tiny_llama().bfloat16(), lora_alpha=8), torch.arange(200)[None]
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data = 2e-4 * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path)
    model, adapter = tiny_llama().bfloat16(), Adapter(tmp_path)
    before = model(ids).logits
    set_adapter(model, adapter.factors, model.device)
    assert not torch.equal(model(ids).logits, before)
    assert torch.equal(model(ids).logits, adapted(ids).logits)
    set_adapter(model, {}, model.device)
    assert torch.equal(model(ids).logits, before)


def test_an_adapter_acts_on_a_quantised_layer_and_reads_no_checkpoint(tmp_path):
    class Int8(torch.nn.Module):
        def __init__(self, weight):
            super().__init__()
            self.qweight = torch.nn.Buffer((weight.detach() * 256).round().clamp(-127, 127).to(torch.int8))

        def forward(self, inputs):
            return inputs @ self.qweight.T.float() / 256

    model, rounded = tiny_llama(), tiny_llama()
    for ours, theirs in zip(model.model.layers, rounded.model.layers, strict=True):
        ours.mlp.up_proj = Int8(ours.mlp.up_proj.weight)
        theirs.mlp.up_proj.weight.data = ours.mlp.up_proj.qweight.float() / 256
    (adapted := with_lora(rounded)).save_pretrained(tmp_path)
    model.name_or_path = str(tmp_path / "no such folder")

    async def play(engine):
        await engine.load_weights(WeightFiles(model.name_or_path, str(tmp_path)))
        return await churn(engine, 2, (3,), longest_prompt=5)

    assert_matches_plain_pass(adapted, asyncio.run(play(engine_for(model))), (3,))


def test_a_checkpoint_under_other_names_is_refused(tmp_path):
    renamed = {f"language_model.{name}": tensor for name, tensor in tiny_llama(seed=1).state_dict().items()}
    save_file(renamed, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"does not hold lm_head\.weight under that name"):
        asyncio.run(engine_for(tiny_llama()).load_weights(WeightFiles(str(tmp_path))))


def test_cudnn_s_attention_is_turned_off_on_cuda_alone():
    torch.backends.cuda.enable_cudnn_sdp(True)
    for device, enabled in (("cpu", True), ("cuda", False)):
        avoid_cudnn(torch.device(device))
        assert torch.backends.cuda.cudnn_sdp_enabled() == enabled


def test_attention_gets_as_many_key_heads_as_query_heads(monkeypatch):
    """Besides cuDNN's, the one fused CUDA kernel that takes a mask asks for that."""
    heads, attend = set(), attention.scaled_dot_product_attention

    def counting(query, key, *others, **options):
        heads.add((query.shape[1], key.shape[1]))
        return attend(query, key, *others, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", counting)
    asyncio.run(ask(engine_for(tiny_llama()), "e", range(20), stop=frozenset()))
    assert {asking == seen for asking, seen in heads} == {True}


def test_a_factory_may_be_in_a_file(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my engine.py").write_text("from support.instant import InstantEngine as make\n")
    engine = {"type": "custom", "factory": "my engine.py:make", "device": "cpu"}
    config = load_config(gym_config(tiny_model, "Cue-v0", ["a"], engine=engine), ["gate.mode=off"])
    monkeypatch.chdir("/")
    with Collector(config) as collector:
        [group] = collector.groups(["a"], size=1)
    assert group.episodes[0].steps[0].logprobs[0] == pytest.approx(-0.1)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("mine.py", "names a file but nothing in it"),
        ("mine", "must be module:function or file.py:function"),
        ("none.py:make", r"engine\.factory: .*none\.py"),
        ("no_such_package:make", r"engine\.factory: cannot import no_such_package"),
        ("mine.py:mkae", "has no mkae"),
        ("mine.py:make", r"must take \(config, model_path\)"),
        ("mine.py:SIZE", "is not a function"),
    ],
)
def test_a_bad_factory_is_refused_before_anything_starts(factory, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("SIZE = 3\ndef make(config): ...\n")
    with pytest.raises(ValueError, match=message):
        Collector({"model": {"name": "m"}, "engine": {"type": "custom", "factory": factory}})
