title: Calibration
parts:
  - doomcut.calibration
  - doomcut.calibration.splits
  - doomcut.calibration.methods
  - doomcut.calibration.methods.paper
  - doomcut.calibration.calibrate
  - doomcut.calibration.audits
  - doomcut.calibration.reading
  - doomcut.calibration.read_scores
  - doomcut.calibration.calibrate.calibrate
  - doomcut.calibration.Cascade: [replay, watch, certify, save]
  - doomcut.calibration.Replay
  - doomcut.calibration.Certificate
  - doomcut.calibration.tasks_needed
