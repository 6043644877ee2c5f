title: Runs and records
parts:
  - doomcut.rollout.storage
  - doomcut.rollout.read_episodes
  - doomcut.rollout.Episode
  - doomcut.rollout.EpisodeSpec
  - doomcut.rollout.Turn
  - doomcut.rollout.Group
  - doomcut.rollout.StopReason
  - doomcut.rollout.TurnStatus
  - doomcut.rollout.storage.records
