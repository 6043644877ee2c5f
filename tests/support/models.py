"""A tiny random Llama, and a tokenizer with one token a byte."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TopKLogitsWarper

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role[0] }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>a\n{% endif %}"
)
ENDERS = [f"<|stop{number}|>" for number in range(200)]
"""With this many tokens that end a reply, a random model's replies are short, and of varied length."""


def tiny_tokenizer(template=CHATML, special=("<|start|>", "<|end|>", *ENDERS)):
    """The second of the `special` tokens ends a turn."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=special[1], chat_template=template)


def tiny_llama(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    shape = {
        "vocab_size": 258 + len(ENDERS),
        "hidden_size": 48,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 8192,
        "initializer_range": 0.08,
        "bos_token_id": None,
        "eos_token_id": list(range(257, 258 + len(ENDERS))),
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | changes)).eval()


def tiny_gemma():
    """With a vision tower. The CPU's stand-in for vLLM's attention has no sliding window."""
    text = tiny_llama(
        "gemma3_text", layer_types=["full_attention"] * 3, hidden_activation="gelu_pytorch_tanh"
    )
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape = AutoConfig.for_model(
        "gemma3",
        text_config=text.config.to_dict(),
        vision_config=tower | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        initializer_range=0.08,
    )
    return AutoModelForCausalLM.from_config(shape).eval()


def with_lora(model, **changes):
    """A PEFT model whose adapter, unlike a new one, changes the outputs."""
    from peft import LoraConfig, get_peft_model

    settings = {"r": 4, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(**settings | changes)).eval()


def assert_played_by(model, episodes):
    for episode in episodes:
        assert episode.steps, episode.error
        logprobs, _ = teacher_forced(model, episode.token_ids)
        for turn in episode.steps:
            assert turn.logprobs == pytest.approx(logprobs[turn.start : turn.start + turn.tokens], abs=1e-4)


def teacher_forced(model, token_ids, temperature=1.0, top_k=None):
    """A plain pass: each token's log-probability (0 for the first), and hidden states."""
    ids = torch.tensor([token_ids], device=model.device)
    with torch.inference_mode():
        output = model(ids, output_hidden_states=True)
    logits = output.logits[0, :-1] / temperature
    if top_k:
        logits = TopKLogitsWarper(top_k)(None, logits)
    logprobs = logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    return [0.0, *logprobs.tolist()], torch.stack(output.hidden_states)[:, 0].cpu().numpy()
