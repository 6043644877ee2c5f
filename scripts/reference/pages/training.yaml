title: Training with the collector
parts:
  - doomcut.rollout.trainers
  - doomcut.rollout.trainers.TrainingCollector:
      [collect, submit, take, set_rewards, update_weights, validate, compare_logprobs, metrics, save, load]
  - doomcut.rollout.trainers.collector
  - doomcut.rollout.trainers.make_batch
  - doomcut.rollout.trainers.Batch
  - doomcut.rollout.trainers.grpo_advantages
  - doomcut.rollout.trainers.gae
  - doomcut.rollout.trainers.learner_weights
  - doomcut.rollout.trainers.micro_batches
