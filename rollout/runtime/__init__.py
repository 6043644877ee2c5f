"""Runs episodes on workers, in Ray actors or in this process, and keeps them running through faults."""
