title: The collector
parts:
  - doomcut.rollout.collector
  - doomcut.rollout.Collector: [start, close, groups, play, set_gate, update_weights, sleep, wake, metrics, reset_metrics]
  - doomcut.rollout.runtime.worker.WorkerInfo
  - doomcut.rollout.config.changes
  - doomcut.rollout.runtime
  - doomcut.rollout.runtime.recovery
  - doomcut.rollout.storage.runs
  - doomcut.rollout.weights
  - doomcut.rollout.runtime.placement
