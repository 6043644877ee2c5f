"""The measurements in the manual. Run one from the repository's root, as `python -m benchmarks NAME`."""
