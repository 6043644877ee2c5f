title: Advantages
parts:
  - doomcut.rollout.gating.outcome
  - doomcut.advantages
  - doomcut.calibration.methods.gradual
  - doomcut.rollout.trainers.advantages
  - doomcut.rollout.trainers.clipping
  - doomcut.rollout.gating.payoff
