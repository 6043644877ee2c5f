"""Sets, warns of or refuses each option of verl's that would bias the gradient once episodes are aborted."""

import logging

from omegaconf import DictConfig, OmegaConf, open_dict

log = logging.getLogger(__name__)

Warnings = dict[str, tuple[list[object], str]]
"""For each of verl's keys: the values that are harmless, and what is wrong with any other."""

_COUNTS_TOKENS = "the number of tokens generated depends on the aborts"
_UNWEIGHTED = "verl's mask cannot give the tokens after a flag their audit weight"
_BIASING: Warnings = {
    "actor_rollout_ref.actor.use_kl_loss": ([False], _UNWEIGHTED),
    "actor_rollout_ref.actor.entropy_coeff": ([0], _UNWEIGHTED),
    "distillation.enabled": ([False], _UNWEIGHTED),
    "actor_rollout_ref.actor.policy_loss.loss_mode": (["vanilla"], "other losses look at whole sequences"),
    "actor_rollout_ref.rollout.top_p": ([1], "the loss does not apply its mask"),
    "actor_rollout_ref.rollout.top_k": ([-1, 0], "the loss does not apply its mask"),
    "algorithm.rollout_correction.rollout_is": ([None, "token"], "an abort changes a sequence's ratio"),
    "algorithm.rollout_correction.rollout_rs": ([None], "it filters by what was generated"),
    "algorithm.rollout_correction.rollout_is_batch_normalize": ([False], _COUNTS_TOKENS),
    "trainer.v1.sampler.custom_sampler.path": ([None], "only if it selects episodes by their content"),
}


def remove_bias(verl: DictConfig) -> None:
    """Change verl's config in place, and log each option that was changed or still does harm."""
    estimator = verl.algorithm.adv_estimator
    if estimator not in ("gae", "grpo", "rloo"):
        raise ValueError(f"algorithm.adv_estimator must be gae, grpo or rloo, not {estimator}")
    for key in ("algorithm.use_kl_in_reward", "algorithm.use_pf_ppo"):
        if OmegaConf.select(verl, key):
            raise ValueError(f"{key} cannot be corrected for aborts; turn it off")

    if estimator == "gae":
        log.warning("Advantages are not whitened: the batch's standard deviation depends on its aborts.")
    set_option(
        verl, "algorithm.norm_adv_by_std_in_grpo", False, "a group's standard deviation depends on its aborts"
    )
    set_option(verl, "algorithm.filter_groups.enable", False, "it selects groups by their outcomes")
    _divide_loss_by_a_constant(verl, "actor_rollout_ref.actor")
    if estimator == "gae" or verl.critic.enable:
        _divide_loss_by_a_constant(verl, "critic")
    warn_of_options(verl, _BIASING, effect="biases the gradient")


def _divide_loss_by_a_constant(verl: DictConfig, role: str) -> None:
    if OmegaConf.select(verl, f"{role}.loss_agg_mode") in ("token-sum", "seq-mean-token-sum"):
        return
    # Without a scale, verl divides by the length of the longest response.
    scale = OmegaConf.select(verl, f"{role}.loss_scale_factor") or verl.data.max_response_length
    set_option(verl, f"{role}.loss_agg_mode", "seq-mean-token-sum-norm", _COUNTS_TOKENS)
    set_option(verl, f"{role}.loss_scale_factor", scale, _COUNTS_TOKENS)


def set_option(verl: DictConfig, key: str, value: object, reason: str) -> None:
    before = OmegaConf.select(verl, key)
    if before != value:
        log.warning("Setting %s=%s in place of %s: %s.", key, value, before, reason)
        with open_dict(verl):
            OmegaConf.update(verl, key, value)


def warn_of_options(verl: DictConfig, options: Warnings, effect: str) -> None:
    for key, (harmless, reason) in options.items():
        value = OmegaConf.select(verl, key, default=harmless[0])
        if value not in harmless:
            log.warning("%s=%s %s: %s.", key, value, effect, reason)
