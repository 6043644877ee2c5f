"""A tiny model that really calls the tool of examples/trl_tools.py, and opens about half of the safes."""

import random
import re
import runpy

import torch
from datasets import Dataset
from trl import GRPOConfig
from trl.chat_template_utils import qwen2_5_chat_template

from support import REPOSITORY
from support.models import tiny_llama, tiny_tokenizer

EXAMPLE = REPOSITORY / "examples" / "trl_tools.py"
Safe, puzzle = map(runpy.run_path(str(EXAMPLE)).get, ("Safe", "puzzle"))
PUZZLES = [puzzle(seed) for seed in range(3)]
ANSWERS = "The dial is stuck.", "Click.", "The safe is open."


def call(number):
    return f'<tool_call>\n{{"name": "dial", "arguments": {{"number": {number}}}}}\n</tool_call>'


def arguments(folder, **changes):
    settings = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
        "num_generations": 2,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "learning_rate": 1e-2,
        "max_steps": 3,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return GRPOConfig(str(folder), **settings | changes)


def job(model, folder, **changes):
    """The arguments of a trainer, TRL's or ours."""
    settings = {"num_generations": 4, "per_device_train_batch_size": 16, "learning_rate": 1e-5}
    settings |= {"max_completion_length": 128, "max_tool_calling_iterations": 6}
    args, rows = arguments(folder, **settings | changes), Dataset.from_list(PUZZLES * 16)
    return {"model": model, "args": args, "train_dataset": rows, "environment_factory": Safe}


def tool_tokenizer(words):
    """With Qwen2.5's template. Its long fixed texts and the `words` are one token each, to save time."""
    tokenizer = tiny_tokenizer(qwen2_5_chat_template)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]})
    text = tokenizer.apply_chat_template(PUZZLES[0]["prompt"], tools=[Safe().dial], tokenize=False)
    system = re.split(r"<\|im_\w+\|>", text)[1]
    answers = [f"user\n<tool_response>\n{answer}\n</tool_response>" for answer in ANSWERS]
    questions = [f"user\n{row['prompt'][0]['content']}" for row in PUZZLES]
    tokenizer.add_tokens([system, "assistant\n", *answers, *questions, *words])
    return tokenizer


def tool_model(tokenizer, **changes):
    shape = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "num_hidden_layers": 2}
    return tiny_llama(**shape | changes)


def teach(folder, steps=150, thought=""):
    """About one number in ten is wrong, and it tries a stuck dial until it is cut off."""
    numbers = [number for row in PUZZLES for number in row["code"]]
    tokenizer = tool_tokenizer([*map(call, [0, *numbers]), "Done."])
    model, rng = tool_model(tokenizer, initializer_range=0.02).train(), random.Random(0)

    def demonstration(row):
        safe, ids = (
            Safe(),
            tokenizer.apply_chat_template(
                row["prompt"], tools=[Safe().dial], add_generation_prompt=True, return_dict=False
            ),
        )
        safe.reset(**row)
        labels = [-100] * len(ids)
        for _ in range(9):
            number = safe.left[0] if safe.left and not safe.jammed and rng.random() > 0.1 else 0
            reply = tokenizer.encode((thought + call(number) if safe.left else "Done.") + "<|im_end|>")
            if not safe.left:
                return ids + reply, labels + reply
            answer = f"\n<|im_start|>user\n<tool_response>\n{safe.dial(number)}\n</tool_response><|im_end|>\n"
            shown = tokenizer.encode(f"{answer}<|im_start|>assistant\n")
            ids, labels = ids + reply + shown, labels + reply + [-100] * len(shown)
        return ids, labels

    optimizer = torch.optim.AdamW(model.parameters(), 4e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, steps)
    for _ in range(steps):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler)
            for rows, filler in zip(
                zip(*map(demonstration, PUZZLES * 3), strict=True), (0, -100), strict=True
            )
        )
        model(ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
