title: Gymnasium, verifiers and other loops
parts:
  - doomcut.rollout.loops
  - doomcut.GatedEnv: [reset, step, finish]
  - doomcut.GatedEpisode: [step, finish, abandon, metrics]
  - doomcut.rollout.loops.verifiers
