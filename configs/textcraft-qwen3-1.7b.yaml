# Qwen3-1.7B on all of TextCraft, as in the paper by Ruan et al.: ReAct, temperature 1 and 20 turns, on one
# GPU. It has not been run.
episodes: 2000

model:
  name: Qwen/Qwen3-1.7B
  # A thinking block would not fit in limits.reply_tokens.
  template_kwargs: {enable_thinking: false}

env: {type: textcraft, prompt: react}
limits: {turns: 20, retries: 0, reply_tokens: 256, context_tokens: 8192}
workers: {count: 1, slots: 128}

# The paper probes layer 28.
probes: {layers: [7, 12, 20, 28]}
calibration: {recall: 0.9, promise: pool, episodes: 2000}
