title: Checking a machine
parts:
  - doomcut.scripts.doctor
  - doomcut.scripts.doctor.checks
  - doomcut.scripts.doctor.engine
  - doomcut.scripts.doctor.report
