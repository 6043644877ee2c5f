title: Settings
parts:
  - doomcut.rollout.config
  - "@settings"
  - "@configs"
  - doomcut.rollout.config.reading
  - doomcut.rollout.config.files
  - doomcut.rollout.load_config
