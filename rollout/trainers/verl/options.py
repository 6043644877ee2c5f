"""doomcut's settings inside verl's config."""

import json
import logging
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ...config import Config
from ...config.files import flatten, load_config
from ...gating.settings import Settings
from .bias import Changes, Neutrals, change, named, unbias

log = logging.getLogger(__name__)

NAME = "doomcut"
"""Of the agent loop, the trainer, the config's section, and the column and field that they exchange."""
GATE = f"trainer.v1.{NAME}"
"""The section that holds the gate's settings, for verl's own loop."""
MANAGED = f"{NAME}_trainer"
"""A key that our trainer sets, to tell our loop that a failed validation episode will be left out."""
ERROR, ROUTED = f"{NAME}_error", f"{NAME}_routed"
"""Fields that our loop returns: why an episode has no outcome, and whether it has `routed_experts`."""
NO_TASKS = (
    "the data set needs a column `task`, which `doomcut prepare tasks` writes; "
    f"to gate a loop of your own, remove +{NAME}"
)

_SET: Changes = {
    "actor_rollout_ref.rollout.calculate_log_probs": (True, "the scorer reads them"),
    "actor_rollout_ref.rollout.agent.default_agent_loop": (NAME, "doomcut's loop runs the episodes"),
}
_TURNS, _TOOLS = "set doomcut's limits.turns", "the environment answers the replies"
_UNUSED: Neutrals = {
    "actor_rollout_ref.rollout.multi_turn.tool_config_path": ((None,), _TOOLS),
    "actor_rollout_ref.rollout.multi_turn.function_tool_path": ((None,), _TOOLS),
    "actor_rollout_ref.rollout.multi_turn.max_assistant_turns": ((None,), _TURNS),
    "actor_rollout_ref.rollout.multi_turn.max_user_turns": ((None,), _TURNS),
    "actor_rollout_ref.rollout.multi_turn.max_tool_response_length": ((256,), "observations are not cut"),
    "actor_rollout_ref.rollout.ignore_eos": ((False,), "a reply ends at its first stop token"),
    "actor_rollout_ref.rollout.full_determinism": ((False,), "our requests have random names"),
    "data.mm_processor_kwargs": (({},), "our environments are text alone"),
}
_UNUSED_REWARDS: Neutrals = {
    "reward.reward_manager.name": (("naive",), "without a reward function, the reward is the environment's"),
    "custom_reward_function.path": ((None,), "verl reads reward.custom_reward_function"),
    "reward_model.enable": ((None, False), "verl reads reward.reward_model"),
}


def collector_config(verl: DictConfig) -> Config:
    """From `+doomcut=NAME_OR_PATH`, or keys under `+doomcut.`. The model and the sampling are verl's."""
    rollout = verl.actor_rollout_ref.rollout
    theirs = {
        "model.name": verl.actor_rollout_ref.model.path,
        "sampling.temperature": rollout.temperature,
        "sampling.top_p": rollout.top_p,
        "sampling.top_k": rollout.top_k if rollout.top_k > 0 else None,
        "workers.count": verl.trainer.nnodes * verl.trainer.n_gpus_per_node,
    }
    given = _plain(verl[NAME])
    if isinstance(given, dict) and (misplaced := sorted({*given} - {*Config.model_fields} & _GATE_KEYS)):
        raise ValueError(f"write +{GATE}.{misplaced[0]}; +{NAME} holds a config of our own environments")
    return load_config(given, [f"{key}={json.dumps(value)}" for key, value in theirs.items()])


def settings(verl: DictConfig) -> Config:
    """For our own environments: the `collector_config`, with verl's template, if verl can run it."""
    if verl.get(NAME) is None:
        raise ValueError("verl's config needs doomcut's: add +doomcut=NAME_OR_PATH")
    config = collector_config(verl)
    rollout, model = verl.actor_rollout_ref.rollout, verl.actor_rollout_ref.model
    longest = rollout.max_model_len or rollout.prompt_length + rollout.response_length
    observed, ours = config.engine.activations == "observer", config.model
    other_tokenizer = ours.tokenizer not in (None, model.tokenizer_path)
    templates, own_gate = {ours.chat_template, model.custom_chat_template}, OmegaConf.select(verl, GATE)
    refusals = {
        "sampling.constrain is not available under verl": config.sampling.constrain != "none",
        "gate.every_tokens is not available under verl": config.gate.every_tokens,
        "model.warm_start has no use in training": ours.warm_start,
        "model.revision is not available under verl; download it, and name the folder": ours.revision,
        "model.tokenizer is verl's actor_rollout_ref.model.tokenizer_path": other_tokenizer,
        "model.chat_template and verl's custom_chat_template differ": len(templates - {None}) > 1,
        "training.max_staleness is not available under verl": config.training.max_staleness,
        f"{GATE} is for verl's own loop; with an env, the gate's settings go into +{NAME}": own_gate,
        f"limits.context_tokens is over the {longest} tokens that verl's data.max_prompt_length and "
        "data.max_response_length, or rollout.max_model_len, allow": config.limits.context_tokens > longest,
        "verl's server gives no hidden states, so a probe needs engine.activations=observer": not observed
        and config.probes.scorer in ("probe", "both"),
    }
    for message, refused in refusals.items():
        if refused:
            raise ValueError(message)
    theirs = {
        "template_kwargs": ours.template_kwargs | (_plain(verl.data.get("apply_chat_template_kwargs")) or {}),
        "tokenizer": model.tokenizer_path,
        "trust_remote_code": ours.trust_remote_code or model.trust_remote_code,
    }
    return config.model_copy(update={"model": ours.model_copy(update=theirs)})


def adapt(verl: DictConfig, config: Config) -> list[str]:
    """For our own environments: change verl's config in place, and return the notices."""
    unused = _UNUSED | ({} if has_rewards(verl) else _UNUSED_REWARDS)
    notices = unbias(verl) + change(verl, _SET) + named(verl, unused, "has no effect on our environments")
    rollout = verl.actor_rollout_ref.rollout
    split = (
        rollout.tensor_model_parallel_size * rollout.data_parallel_size * rollout.pipeline_model_parallel_size
    )
    if config.workers.slots * split > rollout.max_num_seqs:
        notices.append(
            f"workers.slots={config.workers.slots} on each of a server's {split} GPUs is over its "
            f"max_num_seqs={rollout.max_num_seqs}. Replies will queue, within workers.episode_timeout."
        )
    return notices


def gate_settings(verl: DictConfig) -> dict[str, Any]:
    """For verl's own loop: a `Gate`'s settings, with `path` and `timeout` if they were given."""
    given = _plain(OmegaConf.select(verl, GATE)) or {}
    if not isinstance(given, dict):
        raise ValueError(
            f"{GATE} holds the gate's settings; to open a saved gate, write +{GATE}.path={given}"
        )
    if verl.get(NAME) is not None:
        given = _from_collector(verl) | given
    if given.get("every_tokens"):
        raise ValueError(f"{GATE}.every_tokens is not available: verl's server does not pause inside a reply")
    if unknown := sorted({*given} - _GATE_KEYS):
        raise ValueError(f"unknown key {GATE}.{unknown[0]}; the keys are {', '.join(sorted(_GATE_KEYS))}")
    for key, reason in _NO_SKIPS.items():
        if given.get(key):
            log.warning("%s.%s has no effect: %s.", GATE, key, reason)
    off = {"mode": "off"} if given.get("mode") is False else {}  # YAML reads a bare `off` as false
    return given | off | {"skip_tasks": False, "skip_below": 0.0}


def has_tools(verl: DictConfig) -> bool:
    rollout = verl.actor_rollout_ref.rollout
    tools = rollout.multi_turn.tool_config_path or rollout.multi_turn.function_tool_path
    return bool(tools) or rollout.agent.default_agent_loop == "tool_agent"


def has_rewards(verl: DictConfig) -> bool:
    """Whether the job brings a reward of its own."""
    reward = verl.reward
    manager = reward.reward_manager.source != "register"
    return bool(reward.custom_reward_function.path or reward.reward_model.enable or manager)


_GATE_KEYS = {*Settings.model_fields, "path", "timeout"}
_NO_SKIPS = {
    "skip_tasks": "verl needs a reply in every episode",
    "skip_below": "verl's learner reads every token",
}


def _from_collector(verl: DictConfig) -> dict[str, Any]:
    """A config without an env still has settings for the gate, under other names."""
    given = flatten(collector_config(verl).model_dump(exclude_unset=True))
    found, unused = {}, []
    for key, value in given.items():
        section, _, name = key.rpartition(".")
        if name in (*_GATE_KEYS, "every_tokens") and section in (
            "",
            "gate",
            "calibration",
            "training",
            "probes",
        ):
            found |= {} if value is None else {name: value}
        elif section != "sampling" and key not in ("model.name", "workers.count"):
            unused.append(key)
    if unused:
        log.warning(
            "+%s names no env, so verl's own loop runs, and these go unused: %s", NAME, ", ".join(unused)
        )
    return found


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
