# SmolLM2-135M-Instruct, with a longer warm start, on TextCraft goals up to depth 3, for two CPU cores. On a
# CPU without AVX-512 BF16 or AMX, `model.dtype=float32` is faster.
episodes: 100

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: bfloat16
  warm_start: {demonstrations: 480, batch_size: 2, depths: [1, 2, 2, 3]}

env: {type: textcraft, depths: [1, 2, 3], distractors: 5, prompt: plain}
limits: {turns: 15, retries: 0, reply_tokens: 40}
workers: {count: 2, slots: 32}
gate: {audit_probability: 0.2}
calibration: {recall: 0.9, promise: pool, episodes: 1000}
