"""What every engine must do. The vLLM half runs on the real engine, from `make test-vllm`."""

import asyncio
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from doomcut.envs.grammar import reply_grammar
from doomcut.rollout import Config, load_config
from doomcut.rollout.engines import Request
from doomcut.rollout.engines.choice import start_engine
from doomcut.rollout.engines.observer import ObservedEngine, load_observer
from doomcut.rollout.weights.files import WeightFiles
from support.engines import ON_CPU, STOP, TEMPERATURE, ask, assert_matches_plain_pass, churn
from support.models import tiny_llama, tiny_tokenizer, with_lora

LAYERS, TOP_K, NEVER = (1, 2, 3), 40, frozenset()
PROMPT = list(range(40))


@dataclass
class Subject:
    config: Config
    engine: object
    run: object

    def held(self):
        """How many requests anything is still kept for."""

        async def count():
            await asyncio.sleep(0.5)
            engine = self.engine
            if self.config.engine.type == "transformers":
                return engine.requests_held
            in_tap = (await engine.llm.collective_rpc("doomcut_held"))[0]
            return in_tap + engine.llm.get_num_unfinished_requests() + engine.requests_held

        return self.run(count())

    def turn(self, prompt=PROMPT, **options):
        async def once():
            generation = await ask(self.engine, "single", prompt, **{"layers": LAYERS} | options)
            self.engine.release("single")
            return generation

        return self.run(once())

    def assert_is(self, model):
        generation = self.turn()
        assert_matches_plain_pass(model, [(PROMPT, generation)], LAYERS, TOP_K)
        return generation


@pytest.fixture(scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def subject(request, tiny_model):
    # So few blocks that vLLM has to preempt, and so few tokens a pass that prompts are split.
    cramped = {"num_gpu_blocks_override": 14, "max_num_batched_tokens": 48}
    config = load_config(
        {
            "model": {"name": tiny_model},
            "engine": {
                "type": request.param,
                "device": "cpu",
                "step_tokens": 48,
                "options": ON_CPU | cramped,
            },
            "sampling": {"temperature": TEMPERATURE, "top_k": TOP_K, "constrain": "format"},
            "limits": {"context_tokens": 192, "reply_tokens": 8},
            "workers": {"slots": 6},
        }
    )
    with asyncio.Runner() as runner:
        engine, _, _ = runner.run(start_engine(config, tiny_model, LAYERS, 1.0))
        yield Subject(config, engine, runner.run)
        engine.close()


def test_activations_and_logprobs_match_a_plain_pass_under_prefix_hits_and_churn(subject):
    turns = subject.run(churn(subject.engine, 16, LAYERS, longest_prompt=50))
    assert len(turns) > 30
    assert sum(generation.prefilled_tokens < len(prompt) - 15 for prompt, generation in turns) > 15
    assert_matches_plain_pass(tiny_llama(), turns, LAYERS, TOP_K)
    assert subject.held() == 0


def test_they_match_when_there_is_not_room_for_every_request(subject, caplog):
    prompts = np.random.default_rng(1).integers(250, size=(8, 28)).tolist()

    async def one(number, prompt):
        generation = await ask(subject.engine, f"e{number}", prompt, 22 + number, number, NEVER, LAYERS)
        subject.engine.release(f"e{number}")
        return prompt, generation

    async def crowd():
        return await asyncio.gather(*(one(*pair) for pair in enumerate(prompts)))

    before = subject.run(subject.engine.describe())
    assert_matches_plain_pass(tiny_llama(), subject.run(crowd()), LAYERS, TOP_K)
    after = subject.run(subject.engine.describe())
    assert (after["graph_mode"], after["prefill_tokens"]) == ("eager", 48)
    if subject.config.engine.type == "vllm":
        assert 12 * 16 <= after["kv_tokens"] <= 14 * 16
        assert after["preemptions"] > before["preemptions"]
        assert before["preemptions"] or "KV cache is full" in caplog.text
    else:
        assert (after["kv_tokens"], after["preemptions"]) == (6 * 192, 0)


def test_a_reply_follows_its_seed_and_ends_at_a_stop_token_or_the_limit(subject):
    whole = subject.turn(stop=NEVER, seed=5)
    assert (len(whole.token_ids), whole.cut_off) == (6, True)
    assert subject.turn(stop=NEVER, seed=6).token_ids != whole.token_ids
    for token in {*whole.token_ids}:
        length = whole.token_ids.index(token) + 1
        stopped = subject.turn(stop=frozenset({token}), seed=5, max_tokens=max(length, 3))
        assert (stopped.token_ids, stopped.cut_off) == (whole.token_ids[:length], False)
        assert_matches_plain_pass(tiny_llama(), [(PROMPT, stopped)], LAYERS, TOP_K)


async def in_pieces(engine, request, most=None):
    pieces, start = [], len(request.token_ids)
    while len(pieces) != most and (not pieces or pieces[-1][1].paused):
        pieces.append((request.token_ids, await engine.generate(request)))
        await asyncio.sleep(0.02 * (request.seed % 2))  # a slow gate, which vLLM runs ahead of
        ids = request.token_ids + pieces[-1][1].token_ids
        request = replace(request, token_ids=ids, sampled=len(ids) - start)
    engine.release(request.episode_id)
    return pieces


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("constrained", [False, True])
def test_a_reply_is_the_same_with_pauses_and_each_piece_has_its_activation(subject, every, constrained):
    grammar = reply_grammar("bare", ["go north by north", "go south", "get a lamp"]) if constrained else None
    stop = frozenset(tiny_llama().config.eos_token_id) if constrained else frozenset(range(0, 450, 30))
    requests = [Request(f"e{seed}", PROMPT, 20, stop, seed, LAYERS, grammar) for seed in range(6)]

    async def crowd(pause_every):
        asked = (replace(request, pause_every=pause_every) for request in requests)
        return await asyncio.gather(*(in_pieces(subject.engine, request) for request in asked))

    plain, paused = subject.run(crowd(None)), subject.run(crowd(every))
    for [(_, whole)], pieces in zip(plain, paused, strict=True):
        *earlier, last = parts = [generation for _, generation in pieces]
        assert [token for each in parts for token in each.token_ids] == whole.token_ids
        assert [value for each in parts for value in each.logprobs] == pytest.approx(whole.logprobs, abs=1e-4)
        assert {(len(each.token_ids), each.cut_off) for each in earlier} <= {(every, False)}
        assert last.cut_off == whole.cut_off
        assert not any(each.prefilled_tokens for each in parts[1:])
        if not constrained:
            assert_matches_plain_pass(tiny_llama(), pieces, LAYERS, TOP_K)
    assert constrained or {whole.cut_off for [(_, whole)] in plain} == {False, True}
    assert max(map(len, paused)) > 1
    assert subject.held() == 0


def test_an_abort_at_a_pause_ends_the_reply(subject):
    request = Request("e", [1, 2], 180, NEVER, 0, LAYERS, pause_every=2)
    assert [each.paused for _, each in subject.run(in_pieces(subject.engine, request, most=2))] == [True] * 2
    assert subject.held() == 0


def test_a_request_gets_the_layers_that_it_names(subject):
    assert subject.turn(layers=()).activations is None
    assert_matches_plain_pass(tiny_llama(), [(PROMPT, subject.turn(layers=(3, 1)))], (3, 1), TOP_K)


def test_an_abort_ends_its_request_and_no_other(subject):
    async def play():
        doomed = asyncio.ensure_future(ask(subject.engine, "doomed", [1, 2], 180, stop=NEVER, layers=LAYERS))
        await ask(subject.engine, "other", [3, 4], 2, stop=NEVER)
        other = asyncio.ensure_future(ask(subject.engine, "other", PROMPT, layers=LAYERS))
        with pytest.raises(ValueError, match="already has a request"):
            await ask(subject.engine, "doomed", [1])
        subject.engine.release("doomed")
        with pytest.raises(asyncio.CancelledError):
            await doomed
        generation = await other
        subject.engine.release("other")
        return generation

    assert_matches_plain_pass(tiny_llama(), [(PROMPT, subject.run(play()))], LAYERS, TOP_K)
    assert subject.held() == 0


def test_nothing_leaks_over_many_turns(subject):
    async def slot(number):
        for turn in range(40):
            name = f"e{number}-{turn // 4}"
            call = asyncio.ensure_future(ask(subject.engine, name, [number, turn], 2, turn, STOP, LAYERS))
            await asyncio.wait([call], timeout=0.01 * number if turn % 8 == 7 else None)
            if turn % 4 == 3:
                subject.engine.release(name)

    async def play():
        await asyncio.gather(*map(slot, range(6)))

    subject.run(play())
    assert subject.held() == 0


def test_new_weights_replace_the_old_and_their_cache(subject, tiny_model, tmp_path):
    subject.assert_is(tiny_llama())
    tiny_llama(seed=1).save_pretrained(tmp_path / "whole", max_shard_size="100KB")
    subject.run(subject.engine.load_weights(WeightFiles(str(tmp_path / "whole"))))
    assert subject.assert_is(tiny_llama(seed=1)).prefilled_tokens == len(PROMPT)

    subject.run(subject.engine.load_weights(WeightFiles(tiny_model)))
    subject.assert_is(tiny_llama())


def test_adapters_follow_each_other_and_whole_weights(subject, tiny_model, tmp_path):
    def serve(adapted):
        adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        subject.run(subject.engine.load_weights(WeightFiles(tiny_model, str(tmp_path / "adapter"))))
        shutil.rmtree(tmp_path / "adapter")
        assert subject.assert_is(adapted).prefilled_tokens == len(PROMPT)
        assert subject.assert_is(adapted).prefilled_tokens < len(PROMPT)
        return adapted

    serve(with_lora(tiny_llama(), r=12, target_modules=["q_proj", "down_proj", "lm_head"]))
    patterns = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 9}}
    adapted = serve(with_lora(tiny_llama(), use_rslora=True, **patterns))
    subject.run(subject.engine.sleep())
    subject.run(subject.engine.wake())
    subject.assert_is(adapted)

    adapted = with_lora(tiny_llama(), target_modules=["v_proj"], modules_to_save=["model.norm"])
    adapted.base_model.model.model.norm.modules_to_save["default"].weight.data += 0.5
    serve(adapted)
    serve(with_lora(tiny_llama(), target_modules=["o_proj"]))

    tiny_llama(seed=1).save_pretrained(tmp_path / "whole")
    subject.run(subject.engine.load_weights(WeightFiles(str(tmp_path / "whole"))))
    subject.assert_is(tiny_llama(seed=1))
    serve(with_lora(tiny_llama()))

    # vLLM itself would take this one, and play on without its last layer's part.
    with_lora(tiny_llama(num_hidden_layers=4)).save_pretrained(tmp_path / "deeper")
    with pytest.raises((ValueError, AttributeError), match=r"such as model\.layers\.3|no attribute `3`"):
        subject.run(subject.engine.load_weights(WeightFiles(tiny_model, str(tmp_path / "deeper"))))
    subject.run(subject.engine.load_weights(WeightFiles(tiny_model)))
    subject.assert_is(tiny_llama())


def test_it_plays_the_same_after_a_sleep(subject):
    subject.turn()
    subject.run(subject.engine.sleep())
    subject.run(subject.engine.wake())
    assert subject.assert_is(tiny_llama()).prefilled_tokens == len(PROMPT)


@pytest.mark.parametrize("layers", [(1, 2), (3,)])
def test_an_observer_gives_what_the_tap_gives_and_reads_each_token_once(subject, tiny_model, layers):
    observer = load_observer(subject.config, tiny_model, max(layers))
    observed = ObservedEngine(subject.engine, observer)

    async def play():
        first = await ask(observed, "e", PROMPT, layers=layers)
        prompt = [*PROMPT, *first.token_ids, 5, 6]
        second = await ask(observed, "e", prompt, layers=layers)
        observed.release("e")
        return [(PROMPT, first), (prompt, second)]

    turns = subject.run(play())
    assert_matches_plain_pass(tiny_llama(), turns, layers, TOP_K)
    prompt, last = turns[-1]
    assert sum(generation.observer_tokens for _, generation in turns) == len(prompt) + len(last.token_ids) - 1
    assert sum(generation.observer_seconds for _, generation in turns) == pytest.approx(observer.busy_seconds)
    assert len(observer.runner.model.get_decoder().layers) == max(layers)
    assert observer.requests_held == 0


def test_an_observer_reads_each_piece_of_a_reply(subject, tiny_model):
    observed = ObservedEngine(subject.engine, load_observer(subject.config, tiny_model, 2))
    pieces = subject.run(in_pieces(observed, Request("e", PROMPT, 9, NEVER, 0, (2,), pause_every=4)))
    assert [generation.observer_tokens for _, generation in pieces] == [len(PROMPT) + 3, 4, 1]
    assert_matches_plain_pass(tiny_llama(), pieces, (2,), TOP_K)


def test_a_grammar_holds_its_own_reply_and_its_logprobs_are_those_sampled_from(subject):
    tokenizer, actions = tiny_tokenizer(), ["go north", "go south", "get é", "quit"]
    end, grammar = frozenset(tiny_llama().config.eos_token_id), reply_grammar("bare", actions)

    async def one(number):
        request = Request(f"e{number}", PROMPT, 12, end, number, LAYERS, grammar if number else None)
        generation = await subject.engine.generate(request)
        subject.engine.release(request.episode_id)
        return generation

    async def crowd():
        return await asyncio.gather(*map(one, range(10)))

    free, *held = subject.run(crowd())
    assert_matches_plain_pass(tiny_llama(), [(PROMPT, free)], LAYERS, TOP_K)
    replies = [tokenizer.encode(space + action) for action in actions for space in ("", " ")]
    assert len({tuple(generation.token_ids) for generation in held}) > 2
    for generation in held:
        *reply, last = generation.token_ids
        assert reply in replies
        assert last in end
        logits = tiny_llama()(torch.tensor([PROMPT + reply])).logits[0, len(PROMPT) - 1 :] / TEMPERATURE
        for place, token in enumerate(reply):
            allowed = list({other[place] for other in replies if other[:place] == reply[:place]})
            expected = logits[place, token] - logits[place, allowed].logsumexp(0)
            assert generation.logprobs[place] == pytest.approx(expected.item(), abs=1e-4)
    assert subject.held() == 0
