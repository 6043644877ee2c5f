# SmolLM2-135M-Instruct, warm-started, on WebShop's 1,000 products with constrained actions, for two CPU
# cores. Run `doomcut prepare webshop` first, or set `env.data_dir`. On a CPU without AVX-512 BF16 or AMX,
# `model.dtype=float32` is faster.
episodes: 100

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16
  warm_start: {demonstrations: 64, batch_size: 1}

env: {type: webshop, prompt: plain}
sampling: {constrain: actions}
limits: {turns: 8, reply_tokens: 48, context_tokens: 4096}
workers: {count: 2, slots: 16}
gate: {audit_probability: 0.2}
calibration: {recall: 0.9, promise: new_tasks, episodes: 1000}
