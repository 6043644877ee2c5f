title: Tested versions
parts:
  - "@versions"
