"""The three ways to set a threshold: `expected`, `certified` and `paper`."""
