"""## Options that would bias the gradient

In verl's own loop, these apply only in abort mode, except that `skip.rollout_tq` is always refused.

- **Turned off, with a notice:** `norm_adv_by_std_in_grpo`, `filter_groups`, and the whitening of GAE. `grpo`
  and `rloo` then give the same advantages.
- **Changed:** a `loss_agg_mode` that divides by tokens becomes `seq-mean-token-sum-norm`, which divides by a
  constant. The gradient's scale changes with it. So does verl's `actor/entropy`, which becomes an episode's
  sum over `max_response_length`, and falls as aborts shorten the episodes.
- **Warned of, since verl's mask cannot hold the audits' weights:** `use_kl_loss`, `entropy_coeff` and
  `distillation`.
- **Also warned of:** `policy_loss.loss_mode`, `rollout_rs`, `rollout_is=sequence`,
  `rollout_is_batch_normalize`, `custom_sampler`, `top_p`, `top_k`, and an `optim.clip_grad` that
  [clips most steps](advantages.md#clipping).
- **Refused:** `use_kl_in_reward`, `use_pf_ppo`, and other advantage estimators.
"""

from omegaconf import DictConfig, OmegaConf, open_dict

Changes = dict[str, tuple[object, str]]
"""By verl's key: the value to set, and why."""
Neutrals = dict[str, tuple[tuple[object, ...], str]]
"""By verl's key: the values that need no notice, and what the notice says of any other."""

_BY_TOKENS = "the number of tokens generated depends on the aborts"
_UNWEIGHTED = "verl's mask cannot give the tokens after a flag their audit weight"
_SET: Changes = {
    "algorithm.norm_adv_by_std_in_grpo": (False, "a group's standard deviation depends on its aborts"),
    "algorithm.filter_groups.enable": (False, "it selects groups by their outcomes"),
}
_WARNED: Neutrals = {
    "actor_rollout_ref.actor.use_kl_loss": ((False,), _UNWEIGHTED),
    "actor_rollout_ref.actor.entropy_coeff": ((0,), _UNWEIGHTED),
    "distillation.enabled": ((False,), _UNWEIGHTED),
    "actor_rollout_ref.actor.policy_loss.loss_mode": (("vanilla",), "other losses look at whole sequences"),
    "actor_rollout_ref.rollout.top_p": ((1,), "the loss does not apply its mask"),
    "actor_rollout_ref.rollout.top_k": ((-1, 0), "the loss does not apply its mask"),
    "algorithm.rollout_correction.rollout_is": ((None, "token"), "an abort changes a sequence's ratio"),
    "algorithm.rollout_correction.rollout_rs": ((None,), "it filters by what was generated"),
    "algorithm.rollout_correction.rollout_is_batch_normalize": ((False,), _BY_TOKENS),
    "trainer.v1.sampler.custom_sampler.path": ((None,), "only if it selects episodes by their content"),
}
_REFUSED = ("algorithm.use_kl_in_reward", "algorithm.use_pf_ppo")


def unbias(verl: DictConfig) -> list[str]:
    """Change verl's config in place, and return a notice for each option that was set or does harm."""
    if (estimator := verl.algorithm.adv_estimator) not in ("gae", "grpo", "rloo"):
        raise ValueError(f"algorithm.adv_estimator must be gae, grpo or rloo, not {estimator}")
    for key in _REFUSED:
        if OmegaConf.select(verl, key):
            raise ValueError(f"{key} cannot be corrected for aborts; turn it off")
    changes = dict(_SET)
    for role in ("actor_rollout_ref.actor", *["critic"] * bool(estimator == "gae" or verl.critic.enable)):
        mode, scale = (
            OmegaConf.select(verl, f"{role}.{key}") for key in ("loss_agg_mode", "loss_scale_factor")
        )
        if mode not in ("token-sum", "seq-mean-token-sum"):
            changes[f"{role}.loss_agg_mode"] = "seq-mean-token-sum-norm", _BY_TOKENS
            changes[f"{role}.loss_scale_factor"] = scale or verl.data.max_response_length, _BY_TOKENS
    whitening = ["Advantages are not whitened: the batch's standard deviation depends on its aborts."]
    return (
        whitening * (estimator == "gae") + change(verl, changes) + named(verl, _WARNED, "biases the gradient")
    )


def change(verl: DictConfig, changes: Changes) -> list[str]:
    notices = []
    with open_dict(verl):
        for key, (value, reason) in changes.items():
            if (before := OmegaConf.select(verl, key)) != value:
                notices.append(f"Setting {key}={value} in place of {before}: {reason}.")
                OmegaConf.update(verl, key, value)
    return notices


def named(verl: DictConfig, options: Neutrals, effect: str) -> list[str]:
    return [
        f"{key}={given} {effect}: {reason}."
        for key, (neutral, reason) in options.items()
        if (given := OmegaConf.select(verl, key, default=neutral[0])) not in neutral
    ]
