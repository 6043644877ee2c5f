"""Writes a Llama with random weights, its tokenizer, and a job that plays it: SIZE DEVICE MODEL JOB."""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from support.envs import gym_config
from support.models import CHATML

SIZES = {
    # The shape of Llama 3.2 1B: 1.24B parameters.
    "1b": {"vocabulary": 128_256, "width": 2048, "layers": 16, "heads": 32, "reply": 24, "slots": 128},
    "tiny": {"vocabulary": 1024, "width": 64, "layers": 3, "heads": 4, "reply": 3, "slots": 16},
}


def tokenizer(size, reply):
    """Bytes, and invented words. One in `reply` holds a line break, and so ends a reply."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"w{number}" + "Ċ" * (number % reply == 0) for number in range(size - len(tokens) - 2)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=CHATML)


def model(vocabulary, width, layers, heads, **_):
    shape = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=8192,
        initializer_range=width**-0.5,  # logits of about 1, at any width
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=vocabulary - 1,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)


def job(folder, device, layers, reply, slots, **_):
    """An episode's first observation hints at its outcome, so even a random model's states predict it."""
    return gym_config(
        folder,
        "Cue-v0",
        [f"task {number}" for number in range(1000)],
        episodes=slots,
        engine={"type": "transformers", "device": device, "step_tokens": 16 * slots},
        limits={"turns": 8, "retries": 0, "reply_tokens": 4 * reply, "context_tokens": 32 * slots},
        workers={"slots": slots},
        probes={"layers": [layers // 2]},
        calibration={"episodes": max(160, 4 * slots), "promise": "pool", "splits": 1},
        wandb={"mode": "disabled"},
    ) | {"model": {"name": folder, "dtype": "bfloat16"}}


if __name__ == "__main__":
    name, device, folder, job_file = sys.argv[1:]
    size = SIZES[name]
    with torch.device(device):
        model(**size).save_pretrained(folder)
    tokenizer(size["vocabulary"], size["reply"]).save_pretrained(folder)
    Path(job_file).write_text(json.dumps(job(folder, device, **size), indent=1))
