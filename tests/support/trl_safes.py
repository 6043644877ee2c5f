"""Jobs on examples/trl_tools.py, and the tiny model that really calls its tool."""

import runpy

from datasets import Dataset
from trl import GRPOConfig

from support import REPOSITORY
from support.models import tiny_llama

EXAMPLE = REPOSITORY / "examples" / "trl_tools.py"
Safe, PUZZLES, call, teach, tool_tokenizer = map(
    runpy.run_path(str(EXAMPLE.with_name("trl_toy_model.py"))).get,
    ("Safe", "PUZZLES", "call", "teach", "tool_tokenizer"),
)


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


def tool_model(tokenizer, **changes):
    shape = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "num_hidden_layers": 2}
    return tiny_llama(**shape | changes)


def record(owner, method):
    """A list that gets the arguments and the result of each call."""
    calls = []
    real = getattr(owner, method)

    def recorded(*given, **options):
        result = real(*given, **options)
        calls.append((given, result))
        return result

    setattr(owner, method, recorded)
    return calls


def record_outcomes(gate):
    """A list that gets the outcomes of each batch that the gate closes."""
    batches = []
    close_batch = gate.close_batch

    def recorded(batch, examples):
        batches.append([example.outcome for example in examples])
        close_batch(batch, examples)

    gate.close_batch = recorded
    return batches
