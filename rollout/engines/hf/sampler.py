"""Sampling in which each episode brings its own random number, so that batching does not change a reply."""

import torch
from torch import Tensor

from ...config import SamplingConfig


def log_distribution(logits: Tensor, sampling: SamplingConfig) -> Tensor:
    """`[sequences, vocabulary]` log-probabilities after temperature, top-k and top-p, in that order."""
    logits = logits.float()
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if sampling.top_k is not None and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        ranked, order = logits.softmax(-1).sort(descending=True)
        beyond = ranked.cumsum(-1) - ranked >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits.log_softmax(-1)


def sample(logits: Tensor, uniforms: list[float], sampling: SamplingConfig) -> tuple[list[int], list[float]]:
    """A token and its log-probability for each row, by inverting the distribution at a number in [0, 1)."""
    logprobs = log_distribution(logits, sampling)
    cumulative = logprobs.exp().cumsum_(-1)
    targets = cumulative.new_tensor([1 - uniform for uniform in uniforms])[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets).clamp_(max=logits.shape[1] - 1)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()
