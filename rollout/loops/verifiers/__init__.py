"""## verifiers and prime-rl

`doomcut.verifiers:stop(...)` is a stop condition for verifiers 0.4, and needs the extra `verifiers`. In
prime-rl, it goes under `[[orchestrator.train.source]]`. `examples/verifiers.toml` runs with `vf-eval`.

Its arguments are Python literals. They may hold no colon, since verifiers splits the text there.

- [The gate's settings](gate.md#settings), such as `recall`. `baseline`, `skip_tasks` and `skip_below` cannot
  be changed, since the trainer gets one number.
- `path`: a saved gate or a calibrated cascade to start from.
- `folder`: each process keeps its gate, `metrics.jsonl` and a W&B run in `worker-N` under it, and resumes
  from there. Without it, nothing is saved.
- `save_seconds` (60): the time between saves. The gate is also saved when the process exits.
- `wandb_mode`, `wandb_project` and so on: the `wandb.` settings of [a config](settings.md).
- `gate_eval` (False): whether to gate the rollouts of verifiers' `eval` client, as well as those of its
  `train` client.

What it does to a trace:

- An aborted trace has the stop condition `doomcut`. It is still scored, so reward functions must accept an
  unfinished trace.
- The gate does not decide after a turn whose only tool result is empty, since verifiers asks about a call
  that has not run yet in the same form.
- The gate learns `trace.reward` once the episode is over, after judges and `Env.finalize`. It then adds a
  reward named `doomcut`, which takes the total to the corrected reward. Your own rewards keep their values. A
  trace that ends in an error teaches the gate nothing.
- Each trace gets the metrics of `GatedEpisode.metrics`.
- To see the end of each episode, the stop wraps `Env.run_episode` when it is loaded. The episode that loads
  it runs ungated.
- Each worker of an environment server has its own gate, so fewer workers learn sooner.
- Agents that are not `trainable` are left alone. Where one trained agent's reward depends on another's, as in
  self-play, aborts bias it.
"""
