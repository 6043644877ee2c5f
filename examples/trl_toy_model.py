"""Trains a tiny model that calls the tool of trl_tools.py, so that GRPO with tools can be tried on a CPU.

Run `python examples/trl_toy_model.py FOLDER`. The model learns the first three puzzles by heart, and nothing
else. It gets about one number in five wrong, and then tries the stuck dial until it is cut off.
"""

import random
import re
import runpy
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl.chat_template_utils import qwen2_5_chat_template

_example = runpy.run_path(str(Path(__file__).with_name("trl_tools.py")))
Safe, PUZZLES = _example["Safe"], [_example["puzzle"](seed) for seed in range(3)]
ANSWERS = "The dial is stuck.", "Click.", "The safe is open."
IGNORED = -100
"""The label of a token that is not learnt."""


def call(number: int) -> str:
    return f'<tool_call>\n{{"name": "dial", "arguments": {{"number": {number}}}}}\n</tool_call>'


def tool_tokenizer(words: list[str]) -> PreTrainedTokenizerFast:
    """One token a byte, with Qwen2.5's template. Its long texts and the `words` are one token each."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=qwen2_5_chat_template
    )
    text = tokenizer.apply_chat_template(PUZZLES[0]["prompt"], tools=[Safe().dial], tokenize=False)
    system = re.split(r"<\|im_\w+\|>", text)[1]
    answers = [f"user\n<tool_response>\n{answer}\n</tool_response>" for answer in ANSWERS]
    questions = [f"user\n{row['prompt'][0]['content']}" for row in PUZZLES]
    tokenizer.add_tokens([system, "assistant\n", *answers, *questions, *words])
    return tokenizer


def demonstrate(
    tokenizer: PreTrainedTokenizerFast, row: dict, rng: random.Random
) -> tuple[list[int], list[int]]:
    """The token ids of one episode, and their labels."""
    safe = Safe()
    safe.reset(**row)
    options = {"tools": [safe.dial], "add_generation_prompt": True, "return_dict": False}
    ids = tokenizer.apply_chat_template(row["prompt"], **options)
    labels = [IGNORED] * len(ids)
    for _ in range(9):
        number = safe.left[0] if safe.left and not safe.jammed and rng.random() > 0.2 else 0
        reply = tokenizer.encode((call(number) if safe.left else "Done.") + "<|im_end|>")
        if not safe.left:
            return ids + reply, labels + reply
        answer = f"\n<|im_start|>user\n<tool_response>\n{safe.dial(number)}\n</tool_response><|im_end|>\n"
        shown = tokenizer.encode(f"{answer}<|im_start|>assistant\n")
        ids, labels = ids + reply + shown, labels + reply + [IGNORED] * len(shown)
    return ids, labels


def teach(folder: str | Path, steps: int = 150) -> str:
    numbers = [number for row in PUZZLES for number in row["code"]]
    tokenizer, rng = tool_tokenizer([*map(call, [0, *numbers]), "Done."]), random.Random(0)
    shape = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**shape, **tokens))
    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    for _ in range(steps):
        columns = zip(*(demonstrate(tokenizer, row, rng) for row in PUZZLES * 3), strict=True)
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler)
            for rows, filler in zip(columns, (0, IGNORED), strict=True)
        )
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    teach(sys.argv[1])
