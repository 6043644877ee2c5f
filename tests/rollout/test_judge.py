import asyncio

import pytest
import torch

from doomcut.rollout import load_config
from doomcut.rollout.agent.judge import Judge, parameters
from doomcut.rollout.types import Turn, TurnStatus
from support.models import CHATML, tiny_llama, tiny_tokenizer

STEPS = [Turn(0, [0.0], 0, f"act {n}", f"answer {n} <|end|>", TurnStatus.OK, 0) for n in range(30)]


def auditor_in(folder, template=CHATML, **changes):
    model, tokenizer = tiny_llama(**changes), tiny_tokenizer(template)
    tokenizer.add_tokens([" Yes", " No"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Judge(str(folder), load_config({"model": {"name": "any"}})), model, tokenizer


@pytest.mark.parametrize(("template", "answers"), [(CHATML, ("N", "Y")), (None, (" No", " Yes"))])
def test_its_logit_is_the_model_s_own_and_earlier_rounds_are_not_read_again(tmp_path, template, answers):
    auditor, model, tokenizer = auditor_in(tmp_path, template)
    (no,), (yes,) = (tokenizer.encode(answer) for answer in answers)

    async def follow():
        return [await auditor.read("episode", "A task. " * 40, STEPS[:end]) for end in (1, 2, 3)]

    readings = asyncio.run(follow())
    for end, reading in enumerate(readings, 1):
        prompt = auditor.prompt("A task. " * 40, STEPS[:end])
        with torch.no_grad():
            logits = model(torch.tensor([prompt])).logits[0, -1]
        assert reading.logit == pytest.approx(float(logits[no] - logits[yes]), abs=1e-4)
        assert prompt.count(tokenizer.eos_token_id) == (template is not None)
    assert readings[2].tokens < readings[0].tokens / 3
    assert sum(reading.seconds for reading in readings) == pytest.approx(auditor.engine.busy_seconds)


def test_a_long_log_keeps_its_task_and_its_last_round(tmp_path):
    auditor, _, tokenizer = auditor_in(tmp_path, max_position_embeddings=400)
    prompt = auditor.prompt("The task.", STEPS)
    assert len(prompt) < 400
    assert "The task." in tokenizer.decode(prompt) and "answer 29" in tokenizer.decode(prompt)


def test_its_size(tiny_model):
    assert parameters(tiny_model, "key") == sum(p.numel() for p in tiny_llama().model.layers.parameters())
