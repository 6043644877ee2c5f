"""`doomcut doctor CONFIG [key=value ...]` checks that a job will run on its machines. It starts the workers
where the job would, and prints `pass`, `warn`, `FAIL` or `skip` for each check, with a remedy for each
warning and failure. Below, the *tap* is the code that reads *activations* (hidden states) from the
[engine](engines.md).

**Doctor has never run on a GPU.** It is tested on a CPU with both engines. Its GPU verdicts are tested with
invented readings, and its limits for half precision and speed are estimates.
"""
