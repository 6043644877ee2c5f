# From this folder: doomcut run job.yaml --out runs/shop
model:
  name: Qwen/Qwen3-1.7B
  template_kwargs: {enable_thinking: false}
env:
  type: tools
  tools: [shop.py:price, shop.py:buy]
  reward: shop.py:reward
  tasks: tasks.jsonl
  instructions: You run errands in a shop. Say when you are done.
limits: {turns: 10}
calibration: {promise: pool}
