title: The gate
parts:
  - doomcut.rollout.gating
  - doomcut.Gate: [start, fit, load, save, replay, metrics]
  - doomcut.rollout.gating.settings.Settings
  - doomcut.Session: [no constructor, check, acheck, check_start, finish]
  - doomcut.Decision
  - doomcut.Outcome
  - doomcut.rollout.gating.controller
  - doomcut.SharedGate: [no constructor, of]
