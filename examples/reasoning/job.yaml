# One long reply and no tools. From this folder: doomcut run job.yaml --out runs/reasoning
model: {name: Qwen/Qwen3-1.7B}
env:
  type: tools
  reward: marking.py:reward
  tasks: tasks.jsonl
limits: {turns: 1, retries: 0, reply_tokens: 4096}
gate: {every_tokens: 256}
calibration: {promise: pool}
