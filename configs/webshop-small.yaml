# A small model on WebShop's 1,000 products, for two CPU cores. Run `doomcut prepare webshop` first, or set
# env.data_dir.
episodes: 60

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  warm_start: {demonstrations: 32, batch_size: 2}

env: {type: webshop, prompt: plain}
sampling: {constrain: actions}
limits: {turns: 6, reply_tokens: 48, context_tokens: 4096}
workers: {count: 2, slots: 12}
gate: {audit_probability: 0.2}
calibration: {recall: 0.9, promise: new_tasks, episodes: 240}
