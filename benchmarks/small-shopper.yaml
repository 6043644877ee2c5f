# WebShop for training experiments on a CPU, with the tiny model that
# `python -m benchmarks.small_policy small-shopper --shop FOLDER` makes.
model: {name: small-shopper}

env: {type: webshop, split: train, attainable_only: true, prompt: plain}
limits: {turns: 12, retries: 0, reply_tokens: 32, context_tokens: 2048}
workers: {count: 1, slots: 32, threads: 1}
probes: {layers: [2, 3]}
