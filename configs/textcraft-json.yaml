# A small model, with no warm start, asked for JSON. Collect with each `sampling.constrain`, then `doomcut report`.
episodes: 96

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env: {type: textcraft, depths: [1], distractors: 3, prompt: examples, action_format: json}
limits: {turns: 4, retries: 2, reply_tokens: 80}
workers: {count: 2, slots: 24}
gate: {mode: "off"}
