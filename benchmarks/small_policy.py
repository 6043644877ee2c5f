"""Clones a scripted solver into a very small Llama, for training experiments on a CPU.

`python -m benchmarks.small_policy FOLDER` saves it in the Hugging Face format.
"""

import itertools
import logging
import re
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LambdaLR
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from doomcut.envs import Suite
from doomcut.rollout import load_config
from doomcut.rollout.agent.chat import Chat
from doomcut.rollout.agent.warm_start import IGNORED, demonstrations
from doomcut.rollout.config import WarmStartConfig
from doomcut.rollout.engines.hf.engine import find_device
from doomcut.scripts.console import show_logs

from .shopper import Shopper, skimming

log = logging.getLogger("doomcut.small_policy")

TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
BATCH = 8
RATE = 2e-3


def textcraft_tokenizer(suite: Suite) -> Any:
    env = suite.make()
    texts = [env.reset(seed=0, options={"task": task})[0] for task in suite.task_names()]
    texts += [message["content"] for message in suite.build_prompt().messages()] * 10
    for task, actions in itertools.islice(suite.demonstrations([1, 2, 3]), 300):
        env.reset(seed=0, options={"task": task})
        for action in actions:
            answer = env.step(action)[0]
            answer_to_repeat = env.step(action)[0]  # it is often an error, whose words need tokens too
            texts += [action, answer, answer_to_repeat]
    return _tokenizer(texts, words=r" ?[A-Za-z]+| ?\d+|\s|.")


def webshop_tokenizer(suite: Shopper) -> Any:
    env = suite.make()
    texts = [message["content"] for message in suite.build_prompt().messages()] * 100
    for task, actions in itertools.islice(suite.demonstrations(), 1000):
        texts.append(env.reset(seed=0, options={"task": task})[0])
        for action in actions:
            texts += [action, env.step(action)[0]]
    # Each product's code becomes a token of its own, so the other tokens are not spent on codes.
    codes = [code.decode() for code in suite.catalogue.asins.tolist()]
    any_code = re.compile("|".join(map(re.escape, codes)))
    texts = [any_code.sub("", text) for text in texts]
    # A separator takes the space after it, so a word is the same token on a page and inside an action.
    words = r" ?\[SEP\] ?|Find me |: |\w+\[| ?[A-Za-z0-9]+|\s|."
    tokenizer = _tokenizer(texts, words=words, normalizer=skimming())
    tokenizer.add_tokens(codes)
    return tokenizer


def _tokenizer(texts: list[str], *, words: str, normalizer: Any = None) -> Any:
    """Return a tokenizer with about one token for each match of the pattern `words`."""
    core = Tokenizer(models.BPE())
    core.normalizer = normalizer
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(words), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=2048,
        special_tokens=["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE
    )


def make_model(tokenizer: Any, width: int = 128, layers: int = 3) -> Any:
    shape = AutoConfig.for_model(
        "llama",
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(1, width // 32),
        max_position_embeddings=2048,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return AutoModelForCausalLM.from_config(shape)


class Muon(torch.optim.Optimizer):
    """Momentum with its singular values set near 1, scaled to AdamW's size of step.

    torch's own works in bfloat16, which on a CPU without it takes three times as long as the model does.
    """

    def __init__(self, matrices: list[torch.Tensor], rate: float) -> None:
        super().__init__(matrices, {"lr": rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        [group] = self.param_groups
        for shape in {weight.shape for weight in group["params"]}:
            weights = [weight for weight in group["params"] if weight.shape == shape]
            slopes = torch.stack([weight.grad for weight in weights])
            momentum = self.state[weights[0]].setdefault("momentum", torch.zeros_like(slopes))
            update, tall = slopes.lerp(momentum.lerp_(slopes, 0.05), 0.95), shape[0] > shape[1]
            update = (update.mT if tall else update) / (update.norm(dim=(1, 2), keepdim=True) + 1e-7)
            for _ in range(5):  # Newton-Schulz
                gram = update @ update.mT
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            for weight, change in zip(weights, update.mT if tall else update, strict=True):
                weight.mul_(1 - 0.01 * group["lr"]).sub_(change, alpha=0.2 * group["lr"] * max(shape) ** 0.5)


def clone(model: Any, episodes: list[tuple[list[int], list[int]]]) -> None:
    """One pass. Episodes of like length share a batch, so that little is padding."""
    by_length = sorted(episodes, key=lambda episode: len(episode[0]))
    batches = [by_length[start : start + BATCH] for start in range(0, len(episodes), BATCH)]
    matrices = [weight for weight in model.get_decoder().layers.parameters() if weight.ndim == 2]
    others = [weight for weight in model.parameters() if not any(weight is matrix for matrix in matrices)]
    optimizers = (
        Muon(matrices, RATE),
        torch.optim.AdamW(others, RATE, betas=(0.9, 0.98), fused=True),
    )
    schedules = [
        LambdaLR(optimizer, lambda step: min((step + 1) / 50, 2 * (1 - step / len(batches)), 1))
        for optimizer in optimizers
    ]
    for step, index in enumerate(torch.randperm(len(batches)).tolist(), start=1):
        ids, labels = (
            pad_sequence([torch.tensor(episode[part]) for episode in batches[index]], True, padding)
            for part, padding in enumerate((0, IGNORED))
        )
        ids, labels = ids.to(model.device), labels.to(model.device)
        keep = labels[:, 1:] != IGNORED
        states = model.get_decoder()(ids[:, :-1], use_cache=False).last_hidden_state
        loss = torch.nn.functional.cross_entropy(model.lm_head(states[keep]), labels[:, 1:][keep])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for part in (*optimizers, *schedules):
            part.step()
        model.zero_grad()
        if step % 100 == 0:
            log.info("Step %d of %d, loss %.3f", step, len(batches), loss.item())


def main(
    out: Annotated[Path, typer.Argument(help="A new folder.")],
    steps: Annotated[int, typer.Option(min=1, help=f"Each takes {BATCH} demonstrations.")] = 2000,
    seed: int = 0,
    width: Annotated[int, typer.Option(min=32, help="A multiple of 32.")] = 128,
    layers: Annotated[int, typer.Option(min=1)] = 3,
    device: Annotated[str, typer.Option(help="`cpu`, `cuda`, `mps` or `auto`.")] = "cpu",
    shop: Annotated[
        Path | None,
        typer.Option(help="A folder of WebShop's data. With it, a scripted shopper is cloned instead."),
    ] = None,
) -> None:
    if out.exists():
        raise typer.BadParameter(f"{out} exists")
    show_logs()
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    if shop:
        suite = Shopper(data_dir=str(shop), split="train", prompt="plain")
        tokenizer = webshop_tokenizer(suite)
    else:
        suite = load_config("small-policy").env
        tokenizer = textcraft_tokenizer(suite)
    model = make_model(tokenizer, width, layers).to(find_device(device))
    recipe = WarmStartConfig(demonstrations=steps * BATCH, depths=[1, 2, 2, 3])
    clone(model, demonstrations(suite, Chat(tokenizer, suite.build_prompt()), recipe))
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    typer.run(main)
