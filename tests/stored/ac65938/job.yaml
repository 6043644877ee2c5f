model:
  name: model
runtime: local
env:
  type: gym
  id: support.envs:Cue-v0
  tasks:
  - task 0
  - task 1
  - task 2
  - task 3
  - task 4
  - task 5
  - task 6
  - task 7
  - task 8
  - task 9
  - task 10
  - task 11
  - task 12
  - task 13
  - task 14
  - task 15
  - task 16
  - task 17
  - task 18
  - task 19
  - task 20
  - task 21
  - task 22
  - task 23
  - task 24
  - task 25
  - task 26
  - task 27
  - task 28
  - task 29
  - task 30
  - task 31
  - task 32
  - task 33
  - task 34
  - task 35
  - task 36
  - task 37
  - task 38
  - task 39
  kwargs: {}
  action_format: bare
  instructions: ''
  reminder: '?'
limits:
  turns: 30
  retries: 0
  reply_tokens: 6
workers:
  slots: 8
  threads: 1
episodes: 16
gate:
  timeout: 60
  audit_probability: 0.3
probes:
  layers:
  - 1
  - 2
calibration:
  recall: 0.7
  promise: pool
  episodes: 100
  splits: 1
wandb:
  mode: disabled
