"""The parts of the benchmark `hidden-states`."""
