# Llama-3.2-3B on WebShop: ReAct, temperature 1 and AgentGym's 10 turns, on one GPU. It has not been run. Run
# `doomcut prepare webshop` first, or set `env.data_dir`.
episodes: 2000

model:
  name: meta-llama/Llama-3.2-3B-Instruct
  # Or the template would put each day's date in the prompt.
  template_kwargs: {date_string: 26 Jul 2024}

env: {type: webshop, prompt: react}
limits: {turns: 10, retries: 0, reply_tokens: 256, context_tokens: 16384}
workers: {count: 1, slots: 128}

# The paper probes layer 14.
probes: {layers: [7, 14, 21, 28]}
calibration: {recall: 0.9, promise: pool, episodes: 2000}
