# SmolLM2-135M-Instruct with no warm start, asked for JSON on TextCraft, so that many replies are malformed.
# Collect with each value of `sampling.constrain`, and compare the folders with `doomcut report`.
episodes: 96

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env: {type: textcraft, depths: [1], distractors: 3, prompt: examples, action_format: json}
limits: {turns: 4, retries: 2, reply_tokens: 80}
workers: {count: 2, slots: 24}
gate: {mode: "off"}
