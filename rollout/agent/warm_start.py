"""Fine-tunes a small model on a scripted solver's episodes, so that it has successes to calibrate on."""

import itertools
import logging
from pathlib import Path
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from ...envs import Suite
from ...envs.cache import cache_folder, digest, drafting
from ...envs.prompt import write_reply
from ..config import Config, WarmStartConfig
from ..config.policy import load_tokenizer
from ..engines.hf.engine import load_model
from .chat import Chat

log = logging.getLogger(__name__)

IGNORED = -100


def warm_started(config: Config, base: str) -> Path:
    """The folder of the fine-tuned model, trained now unless it is cached. `base` identifies the weights."""
    recipe = config.model.warm_start
    suite = config.env
    assert recipe is not None
    half = config.model.dtype == "bfloat16"
    inputs = [
        base,
        recipe.model_dump(),
        suite.rules(),
        repr(suite.build_prompt()),
        config.model.template_kwargs,
        half,
        *filter(None, [config.model.revision, config.model.tokenizer, config.model.chat_template]),
    ]
    folder = cache_folder() / f"warm-start-{digest(inputs)}"
    with drafting(folder) as draft:
        if draft:
            log.info(
                "Warm start: fine-tuning on %d demonstrations, once, into %s", recipe.demonstrations, folder
            )
            disable_progress_bar()
            tokenizer = load_tokenizer(config, config.model.name)
            chat = Chat(tokenizer, suite.build_prompt(), config.model.template_kwargs)
            model = load_model(config.model.name, config.engine.device, "float32", **config.model.loading)
            _train(model, demonstrations(suite, chat, recipe), recipe, half)
            model.save_pretrained(draft)
            tokenizer.save_pretrained(draft)
            del model
            torch.cuda.empty_cache()
    return folder


def demonstrations(suite: Suite, chat: Chat, recipe: WarmStartConfig) -> list[tuple[list[int], list[int]]]:
    """(token ids, labels) of solver episodes on train goals; only the replies are labelled."""
    plans = itertools.islice(itertools.cycle(suite.demonstrations(recipe.depths)), recipe.demonstrations)
    env = suite.make()
    episodes = []
    for index, (task, actions) in enumerate(plans):
        context = chat.begin(env.reset(seed=index, options={"task": task})[0])
        ids: list[int] = []
        labels: list[int] = []
        for action in actions:
            reply = chat.write(write_reply(action, chat.prompt.action_format))
            ids += context + reply
            labels += [IGNORED] * len(context) + reply
            context = chat.follow(reply, env.step(action)[0])
        episodes.append((ids, labels))
    if not episodes:
        raise ValueError("model.warm_start: this environment has no train task that its solver can solve")
    return episodes


def _train(
    model: Any, episodes: list[tuple[list[int], list[int]]], recipe: WarmStartConfig, half: bool
) -> None:
    """With `half`, the passes are in bfloat16, and the weights stay in float32."""
    for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
        embeddings.requires_grad_(False)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    batches = [
        episodes[start : start + recipe.batch_size] for start in range(0, len(episodes), recipe.batch_size)
    ]
    optimizer = torch.optim.AdamW(weights, lr=recipe.learning_rate, fused=model.device.type != "mps")
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 2, 1 - step / len(batches))
    )
    for step, batch in enumerate(batches, start=1):
        # Packed into one row with no padding: transformers keeps the episodes apart by their positions.
        ids, targets, positions = torch.tensor(
            [row for ids, labels in batch for row in zip(ids, labels[1:], range(len(ids)), strict=False)],
            device=model.device,
        ).T
        keep = (targets != IGNORED).nonzero()[:, 0]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=half):
            output = model(ids[None], position_ids=positions[None], logits_to_keep=keep, use_cache=False)
            loss = torch.nn.functional.cross_entropy(output.logits[0], targets[keep])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 8 == 0 or step == len(batches):
            log.info("Warm start: step %d of %d, loss %.3f", step, len(batches), loss.item())
