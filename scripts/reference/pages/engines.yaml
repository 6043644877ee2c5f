title: Engines
parts:
  - doomcut.rollout.engines
  - doomcut.rollout.engines.vllm
  - doomcut.rollout.engines.hf
  - doomcut.rollout.engines.observer
  - doomcut.rollout.agent.episode
  - doomcut.rollout.engines.base
  - doomcut.rollout.engines.Engine: [generate, release]
  - doomcut.rollout.engines.Request: [pauses_after]
  - doomcut.rollout.engines.Generation
  - doomcut.rollout.engines.ManagedEngine: [load_weights, sleep, wake, describe, token_seconds, close]
  - doomcut.rollout.weights.files.WeightFiles
  - doomcut.rollout.weights.files.read_weights
  - doomcut.rollout.engines.Capabilities
