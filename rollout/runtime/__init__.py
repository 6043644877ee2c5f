"""## Where workers run

Workers are Ray actors. Without `ray.address`, doomcut joins the cluster that your program has started, or
else starts a private one that uses loopback only, with a fresh token. With `runtime=local`, one worker runs
in your own process. Nothing is then restarted, and an environment that crashes or blocks takes the process
with it.

Workers are reserved together, and share GPUs if they outnumber them. A request that the cluster cannot hold
fails at once, unless `ray.autoscaling` is set. One whose resources are in use waits up to
`workers.start_timeout`.

Every node needs the same doomcut, and your own environment or engine: a module installed, or a file at the
same path. No shared file system is needed. Only the driver, the process that holds the collector, writes
`--out` and logs to W&B. Each node downloads a model id for itself; a model folder that it cannot see is sent
through Ray and kept in `DOOMCUT_CACHE`. The tests run two nodes on one machine, with logical GPUs.
"""
