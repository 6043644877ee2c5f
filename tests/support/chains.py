"""Real models whose weights are set by hand, so that each token follows from the one before it."""

import torch

from support.models import tiny_llama, tiny_tokenizer

END = "<|im_end|>"
NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_TAGS = [f"<{slash}{name}>" for name in ("tool_call", "tool_response", "think") for slash in ("", "/")]


def qwen_tokenizer(template=NO_TOOLS, phrases=()):
    """One token a byte, with Qwen's control tokens and tags."""
    tokenizer = tiny_tokenizer(template, ["<|im_start|>", END, "<|endoftext|>"])
    tokenizer.add_tokens([*QWEN_TAGS, *phrases])
    return tokenizer


def save_chain(folder, chain):
    """`chain` gives the chances of what follows each phrase. A reply begins after a line break."""
    tokenizer = qwen_tokenizer(phrases=[phrase for phrase in chain if phrase not in ("\n", *QWEN_TAGS)])
    size, width = len(tokenizer), 288
    shape = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 32}
    model = tiny_llama(vocab_size=size, eos_token_id=tokenizer.eos_token_id, **shape)
    chances = torch.full((size, width), 1e-12)
    for phrase, following in chain.items():
        for later, chance in following.items():
            [row], [column] = map(tokenizer.encode, (later, phrase))
            chances[row, column] = chance
    with torch.no_grad():
        model.model.layers[0].self_attn.o_proj.weight.zero_()
        model.model.layers[0].mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(size, width))
        model.lm_head.weight.copy_(chances.log() / width**0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def call(item):
    return f'{{"name": "buy", "arguments": {{"item": "{item}"}}}}'


SHOPPER = {
    "\n": {"<tool_call>": 0.65, "I am done.": 0.35},
    "<tool_call>": {call("apple"): 0.45, call("milk"): 0.45, call("gold"): 0.05, '{"name": buy}': 0.05},
    **{text: {"</tool_call>": 1} for text in (*map(call, ("apple", "milk", "gold")), '{"name": buy}')},
    "</tool_call>": {END: 1},
    "I am done.": {END: 1},
}
THINKER = {
    "\n": {"<think>": 1},
    "<think>": {" so": 0.5, " hmm": 0.5},
    " so": {" so": 0.85, "</think> It is 12.": 0.15},
    " hmm": {" hmm": 0.96, "</think> It is 7.": 0.04},
    "</think> It is 12.": {END: 1},
    "</think> It is 7.": {END: 1},
}
"""One line of thought is short, and right for half the example's tasks. The other is long, and wrong."""
