"""Grammar-constrained decoding for the transformers engine, with the same token masks as vLLM's."""

from typing import Any

from torch import Tensor

from ....envs.extras import from_extra

with from_extra("grammar"):
    import xgrammar

CACHE_BYTES = 256 * 2**20


class Constraints:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        """`vocabulary` is the width of the logits, which may be padded beyond the tokenizer's."""
        # xgrammar would read a control token's name as text, and so allow it inside a reply.
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        pieces = {index: piece for piece, index in tokenizer.get_vocab().items() if index not in special}
        whole = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=vocabulary)
        plain = xgrammar.TokenizerInfo.from_vocab_and_metadata(
            [pieces.get(index, "") for index in range(vocabulary)], whole.dump_metadata()
        )
        self._compiler = xgrammar.GrammarCompiler(plain, max_threads=1, cache_limit_bytes=CACHE_BYTES)

    def matcher(self, grammar: str, stop_tokens: frozenset[int]) -> "Matcher":
        """Make a matcher. It is slow for a new grammar, and safe to call from any thread."""
        compiled = self._compiler.compile_grammar(grammar)
        return xgrammar.GrammarMatcher(compiled, override_stop_tokens=list(stop_tokens))


Matcher = xgrammar.GrammarMatcher


def mask(logits: Tensor, matchers: list[Matcher | None]) -> Tensor:
    """`[sequences, vocabulary]`, with minus infinity for what each row's matcher does not allow next."""
    bits = xgrammar.allocate_token_bitmask(*logits.shape)  # allows everything
    for row, matcher in enumerate(matchers):
        if matcher:
            matcher.fill_next_token_bitmask(bits, row)
    logits = logits.float()
    on_cpu = logits.device.type == "cpu"
    # The other backends compile a kernel, which needs a toolchain on the worker.
    xgrammar.apply_token_bitmask_inplace(
        logits, bits.to(logits.device), backend="cpu" if on_cpu else "torch_native"
    )
    return logits
