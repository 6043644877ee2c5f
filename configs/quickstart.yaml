# SmolLM2-135M-Instruct, warm-started, on TextCraft goals of depth 1: the whole pipeline, sized for two CPU
# cores. One error decides these tasks, so an error limit does as well as the gate. `make quickstart` runs a
# job on which the gate leads.
episodes: 96

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  # Calibration needs successes, and this model has few of them without help.
  warm_start: {demonstrations: 48, batch_size: 2, depths: [1]}

env: {type: textcraft, depths: [1], distractors: 3, prompt: plain}
limits: {turns: 8, retries: 0, reply_tokens: 32}

# On a CPU, two single-threaded workers are faster than one with two threads.
workers: {count: 2, slots: 24}

# Twice the default, so that so short a run has enough audits for an estimate.
gate: {audit_probability: 0.2}

calibration: {recall: 0.9, promise: pool, episodes: 360}
