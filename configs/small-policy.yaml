# TextCraft for training experiments on a CPU, with the tiny model that
# `python -m benchmarks.small_policy small-policy` makes.
model: {name: small-policy}

env: {type: textcraft, depths: [1, 2, 3], split: train, distractors: 2, prompt: plain}
limits: {turns: 20, retries: 0, reply_tokens: 32, context_tokens: 2048}
workers: {count: 1, slots: 32, threads: 1}
probes: {layers: [2, 3]}
