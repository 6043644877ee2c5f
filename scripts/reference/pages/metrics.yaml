title: Metrics
parts:
  - doomcut.rollout.metrics
  - "@metrics"
  - doomcut.rollout.metrics.meter
  - doomcut.rollout.metrics.tracking
