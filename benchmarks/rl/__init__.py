"""Training with and without the gate, and with the controls that a sceptic would run."""
