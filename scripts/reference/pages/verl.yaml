title: verl
parts:
  - doomcut.rollout.trainers.verl
  - doomcut.rollout.trainers.verl.tool_trainer
  - doomcut.rollout.trainers.verl.bias
  - doomcut.rollout.trainers.verl.base
  - doomcut.rollout.trainers.verl.trainer
