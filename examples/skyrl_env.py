"""The gate in SkyRL. Import this where you register your environments, in the task that runs the generator.

Name `gsm8k_gated` in the training data's `env_class` column, and leave the validation data as it is. Set

    trainer.algorithm.loss_reduction=seq_mean_token_sum_norm trainer.algorithm.max_seq_len=YOUR_LIMIT
    trainer.algorithm.grpo_norm_by_std=false trainer.algorithm.use_kl_loss=false
"""

from typing import Any

import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv, BaseTextEnvStepOutput, ConversationType
from skyrl_gym.envs.gsm8k.multi_turn_env import GSM8kMultiTurnEnv

import doomcut

gate = doomcut.Gate(recall=0.9, guarantee="expected")  # the generator's threads share it


class Gated(BaseTextEnv):
    def init(self, prompt: ConversationType) -> tuple[ConversationType, dict[str, Any]]:
        prompt, metadata = super().init(prompt)
        self.episode = doomcut.GatedEpisode(gate, prompt)
        return prompt, metadata

    def step(self, action: str) -> BaseTextEnvStepOutput:
        out = super().step(action)
        out["reward"], out["done"] = self.episode.step(
            action, out["observations"], out["reward"], out["done"]
        )
        return out

    def close(self) -> None:
        self.episode.finish()  # `max_input_length` may have ended it
        super().close()

    @classmethod
    def aggregate_metrics(cls, metrics: list[dict[str, Any]]) -> dict[str, Any]:
        ours = {f"doomcut/{key}": value for key, value in gate.metrics().items() if value is not None}
        return super().aggregate_metrics(metrics) | ours


class GatedGSM8k(Gated, GSM8kMultiTurnEnv):  # put your own environment here
    pass


skyrl_gym.register("gsm8k_gated", GatedGSM8k)
