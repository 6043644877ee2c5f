title: Scorers
parts:
  - doomcut.probes
  - doomcut.probes.combined
  - doomcut.probes.history
  - doomcut.rollout.agent.trained_judge
  - doomcut.rollout.agent.judge
