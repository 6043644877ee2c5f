# Qwen3-1.7B on WebShop: ReAct, temperature 1 and AgentGym's 10 turns, on one GPU. It has not been run. Run
# `doomcut prepare webshop` first, or set `env.data_dir`.
episodes: 2000

model:
  name: Qwen/Qwen3-1.7B
  # A thinking block would not fit in limits.reply_tokens.
  template_kwargs: {enable_thinking: false}

env: {type: webshop, prompt: react}
limits: {turns: 10, retries: 0, reply_tokens: 256, context_tokens: 16384}
workers: {count: 1, slots: 128}

# The paper probes layer 28.
probes: {layers: [7, 12, 20, 28]}
calibration: {recall: 0.9, promise: pool, episodes: 2000}
