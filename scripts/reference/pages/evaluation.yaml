title: Evaluation and the report
parts:
  - doomcut.calibration.evaluation
  - doomcut.scripts.report.advice
  - doomcut.scripts.report
  - doomcut.scripts.commands.evaluating
