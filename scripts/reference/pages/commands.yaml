title: Commands
parts:
  - "@commands"
