"""Where episodes run: on Ray actors, or in this process."""
