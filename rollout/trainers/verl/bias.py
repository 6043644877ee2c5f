"""Sets, warns of or refuses each option of verl's that would bias the gradient once episodes are aborted."""

import logging

from omegaconf import DictConfig, OmegaConf, open_dict

log = logging.getLogger(__name__)

Warnings = dict[str, tuple[list[object], str]]
"""For each of verl's keys: the values that are harmless, and what is wrong with any other."""

_FILTER = "algorithm.filter_groups.enable"
_WANTS_TAKES_OVER = (
    "The gate takes over its job, and passes over most groups of equal rewards before they start"
)
_COUNTS_TOKENS = "the number of tokens generated depends on the aborts"
_BIASING: Warnings = {
    "distillation.enabled": ([False], "its loss cannot give the tokens after a flag their audit weight"),
    "actor_rollout_ref.actor.policy_loss.loss_mode": (["vanilla"], "other losses look at whole sequences"),
    "actor_rollout_ref.rollout.top_p": ([1], "the loss does not apply its mask"),
    "actor_rollout_ref.rollout.top_k": ([-1, 0], "the loss does not apply its mask"),
    "algorithm.rollout_correction.rollout_is": ([None, "token"], "an abort changes a sequence's ratio"),
    "algorithm.rollout_correction.rollout_rs": ([None], "it filters by what was generated"),
    "algorithm.rollout_correction.rollout_is_batch_normalize": ([False], _COUNTS_TOKENS),
    "trainer.v1.sampler.custom_sampler.path": ([None], "only if it selects episodes by their content"),
}


def remove_bias(verl: DictConfig, *, chooses_tasks: bool) -> bool:
    """Change verl's config in place, and log each option that was changed or still does harm.

    Return whether the job had asked for dynamic sampling, which drops groups of equal rewards.
    """
    estimator = verl.algorithm.adv_estimator
    if estimator not in ("gae", "grpo", "rloo"):
        raise ValueError(f"algorithm.adv_estimator must be gae, grpo or rloo, not {estimator}")
    for key in ("algorithm.use_kl_in_reward", "algorithm.use_pf_ppo"):
        if OmegaConf.select(verl, key):
            raise ValueError(f"{key} cannot be corrected for aborts; turn it off")

    samples_dynamically = bool(OmegaConf.select(verl, _FILTER))
    if samples_dynamically:
        successor = (
            _WANTS_TAKES_OVER if chooses_tasks else "With choose_tasks off, nothing takes over its job"
        )
        set_option(verl, _FILTER, False, f"it selects groups by their outcomes. {successor}")
        # verl would have overridden this while it filtered, and would now refuse one over a step's size.
        set_option(verl, "data.gen_batch_size", None, "only the filter draws more prompts than a step has")
    for role in ("actor_rollout_ref.actor", "critic"):
        key = f"{role}.loss_agg_mode"
        if OmegaConf.select(verl, key) == "seq-mean-token-mean":
            set_option(verl, key, "token-mean", "an episode's length depends on where it was aborted")
        elif OmegaConf.select(verl, key) == "seq-mean-token-sum-norm":
            # Without a factor, verl divides by the length of the longest response.
            factor = OmegaConf.select(verl, f"{role}.loss_scale_factor") or verl.data.max_response_length
            set_option(verl, f"{role}.loss_scale_factor", factor, _COUNTS_TOKENS)
    warn_of_options(verl, _BIASING, effect="biases the gradient")
    return samples_dynamically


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
