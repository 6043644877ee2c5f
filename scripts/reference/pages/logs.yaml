title: Log formats
parts:
  - doomcut.rollout.transcripts
  - doomcut.read_transcripts
  - doomcut.rollout.transcripts.LoggedEpisode
  - doomcut.rollout.transcripts.files
  - doomcut.rollout.transcripts.formats
  - doomcut.rollout.transcripts.fields
  - doomcut.rollout.transcripts.tasks
  - doomcut.rollout.transcripts.reading
