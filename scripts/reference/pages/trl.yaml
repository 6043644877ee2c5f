title: TRL
parts:
  - doomcut.rollout.trainers.trl
  - doomcut.rollout.trainers.trl.GRPOTrainer
  - doomcut.rollout.trainers.trl.own_loop
  - doomcut.rollout.trainers.trl_options
  - doomcut.rollout.trainers.trl.collecting
  - doomcut.rollout.trainers.trl.collector_config
