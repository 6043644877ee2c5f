"""doomcut is a plugin for verl 0.9.1, which adds the trainer mode `doomcut`. That is verl's synchronous
trainer with [a gate](gate.md), which *aborts* episodes that look doomed, lets a random few of them run on as
*audits*, and uses those to [keep the gradient unbiased](advantages.md). [Trainers](../trainers.md) shows how
to turn it on.

Install the extra `verl` on every node, beside verl's own vLLM. `algorithm.adv_estimator` may be `grpo`,
`rloo` or `gae` (PPO). `trainer.use_v1=false` is refused, since verl's legacy trainer would run without the
gate.

None of this has run on a GPU. The tests run verl's `fit()` and FSDP workers on a CPU, with a tiny model and a
stand-in for the inference server. Reward models, images and several nodes are untested.
"""
