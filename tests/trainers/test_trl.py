"""TRL's real GRPOTrainer with episodes from our collector, on a CPU."""

import json

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification

from doomcut.rollout import Group, StopReason, load_config
from doomcut.rollout.gating.scale import Scale
from doomcut.rollout.trainers import grpo_advantages, make_batch
from doomcut.rollout.trainers.trl import GRPOTrainer
from support import REPOSITORY, toy, two_ranks
from support.envs import cue_config
from support.episodes import changed
from support.models import CHATML, SMOLLM, assert_played_by, tiny_llama, tiny_tokenizer
from support.tracking import wandb_points
from support.trl_safes import arguments, record


class Watched(GRPOTrainer):
    """Checks every batch against the model that is being trained."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.seen = []
        self.collector.take = self.watching(self.collector.take)
        self.collector.validate = self.watching(self.collector.validate)

    def watching(self, method):
        def watched(*arguments, **options):
            groups = method(*arguments, **options)
            self.seen.append([episode for group in groups for episode in group.episodes])
            return groups

        return watched

    def _generate_and_score_completions(self, inputs):
        scale = self.gate.scale()
        output = super()._generate_and_score_completions(inputs)
        if not self.collector.config.training.max_staleness:
            assert_played_by(self.model, self.seen[-1][:4])
        if len(self.reward_funcs) == 1:
            batch = make_batch(self.seen[-1])
            sampled = output["tool_mask"] > 0
            for row, length in enumerate(batch.lengths - batch.prompt_lengths):
                sampled[row, length:] = False  # TRL pads that mask with ones
            assert output["completion_ids"][sampled].tolist() == batch.token_ids[batch.loss_mask].tolist()
            assert (
                output["sampling_per_token_logps"][sampled].tolist()
                == batch.logprobs[batch.loss_mask].tolist()
            )
            credited = (output["advantages"] * output["completion_mask"])[sampled].numpy()
            scale = scale or batch.scale
            expected = grpo_advantages(batch)[batch.loss_mask] / scale.group_std / scale.episodes
            assert credited == pytest.approx(expected, rel=1e-4, abs=1e-5)
        return output


def logging_all(model):
    return load_config(cue_config(model), ["training.log_all=true"])


def inputs_from(trainer, episodes):
    """The inputs of the trainer's loss, if its collector returned this one group."""
    for name in ("start", "update_weights", "set_rewards"):
        setattr(trainer.collector, name, lambda *_: None)
    trainer.collector.submit_offers = lambda offers, *_: [offer.row for offer in offers]
    trainer.collector.take = lambda **_: [Group(episodes[0].spec.visit, "toy", tuple(episodes))]
    # With these in the place of what earlier steps would have shown, the divisors cancel.
    trainer.gate.scale = lambda: Scale(0.25, 0.7, tokens=2, episodes=2, varied_share=1, trained_share=1)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer._prepare_inputs([{"task": "toy"}] * len(episodes))


def expected_gradient(folder, tiny_model, aborts=True, reward_funcs=None, **changes):
    model = toy.toy_model()
    model.config.name_or_path = tiny_model
    trainer = GRPOTrainer(
        model,
        reward_funcs,
        args=arguments(folder, per_device_train_batch_size=2, **{"max_completion_length": 2} | changes),
        processing_class=tiny_tokenizer(),
        doomcut=cue_config(tiny_model),
    )
    if trainer.ref_model:
        trainer.ref_model.lm_head.bias = model.lm_head.bias
        trainer.ref_model.load_state_dict(toy.toy_model(seed=1).state_dict())
    total = 0
    for chance, episodes in toy.pairs(model, aborts):
        total -= chance * toy.gradient(model, trainer.compute_loss(model, inputs_from(trainer, episodes)))
    return total


@pytest.mark.parametrize("loss_type", ["dapo", "dr_grpo", "cispo"])
def test_the_mean_gradient_of_the_loss_is_the_true_one(tmp_path, tiny_model, loss_type):
    found = expected_gradient(tmp_path, tiny_model, loss_type=loss_type, epsilon_high=5.0)
    assert toy.error(found, toy.true_gradient(toy.toy_model())) < 1e-3


def test_reward_functions_see_true_rewards_and_are_weighted_once(tmp_path, tiny_model):
    seen = []

    def halved(environment_reward, **_):
        seen.extend(environment_reward)
        return [reward / 2 for reward in environment_reward]

    def squared(environment_reward, **_):
        return [reward**2 / 4 for reward in environment_reward]

    rewards = {key: 1.5 * reward + reward**2 / 4 for key, reward in toy.REWARDS.items()}
    found = expected_gradient(tmp_path, tiny_model, reward_funcs=[halved, squared])
    assert {reward for reward in seen if not np.isnan(reward)} == set(toy.REWARDS.values())
    assert toy.error(found, toy.true_gradient(toy.toy_model(), rewards)) < 1e-3


@pytest.mark.parametrize("success", [None, "environment", "bonus"])
def test_the_environment_says_what_is_a_success_unless_a_function_is_named(tmp_path, tiny_model, success):
    def bonus(completions, **_):
        return [1.0] * len(completions)

    args = arguments(tmp_path, max_steps=1, per_device_train_batch_size=16)
    trainer = Watched(tiny_model, bonus, args, doomcut=cue_config(tiny_model), success=success)
    trainer.train()
    won = sum(episode.success for episode in trainer.seen[0])
    assert 0 < won < 16
    assert trainer.gate.metrics()["episodes/succeeded"] == (16 if success == "bonus" else won)


@pytest.mark.parametrize(
    "term", [{"beta": 8.0}, {"beta": 8.0, "loss_type": "dr_grpo"}, {"entropy_coef": 8.0}], ids=str
)
def test_the_kl_and_entropy_terms_get_the_audit_weight(tmp_path, tiny_model, term):
    gated, whole = (
        expected_gradient(tmp_path, tiny_model, aborts=aborts, **term) for aborts in (True, False)
    )
    assert toy.error(gated, whole) < 1e-3
    assert toy.error(whole, toy.true_gradient(toy.toy_model())) > 0.1


def test_the_learner_leaves_out_tokens_without_an_advantage_and_its_gradient_stays(tmp_path, tiny_model):
    args = arguments(tmp_path, per_device_train_batch_size=2)
    trainer = GRPOTrainer(tiny_model, args=args, doomcut=cue_config(tiny_model))
    model = trainer.model
    # Each audit gets just the reward that was forecast at its flag, so its second turn has no advantage.
    first, *_, last = [episode for _, episode in toy.outcomes(toy.toy_model(), aborts=False)]
    episodes = [
        changed(each, flag_turn=1, audit_probability=0.25, predicted_reward=each.reward)
        for each in (first, last)
    ]
    generated = record(trainer, "_generate_and_score_completions")
    cut = inputs_from(trainer, episodes)
    [(_, batch)] = generated
    whole = batch | {"completion_mask": torch.ones_like(batch["completion_mask"])}

    widths = []
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: widths.append(given[0].size(1)))
    ours = toy.gradient(model, trainer.compute_loss(model, cut))
    theirs = toy.gradient(model, trainer.compute_loss(model, whole))
    assert widths == [3, 5]
    assert toy.error(ours, theirs) < 1e-4


def test_training_with_aborts_validation_wandb_and_a_resume(tiny_model, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    wandb.teardown()  # W&B reads its variables once, which may have been in an earlier test
    options = {
        "per_device_train_batch_size": 32,
        "gradient_accumulation_steps": 4,
        "learning_rate": 1e-4,
        "max_steps": 5,
        "save_strategy": "steps",
        "save_steps": 5,
    }
    trainer = Watched(
        tiny_model,
        args=arguments(tmp_path, report_to="wandb", eval_strategy="steps", eval_steps=5, **options),
        eval_dataset=Dataset.from_dict({"task": ["task 1", "task 2"]}),
        doomcut=logging_all(tiny_model),
    )
    trainer.train()
    wandb.finish()
    *batches, validation = trainer.seen
    reasons = [episode.stop_reason for episode in batches[-1]]
    assert StopReason.ABORTED in reasons
    assert [batch[0].policy_version for batch in batches] == list(range(1, 6))
    assert {(episode.spec.phase, len(episode.scores)) for episode in validation} == {("validation", 0)}

    points = [point for point in wandb_points(tmp_path) if "train/doomcut/total/episodes" in point]
    assert [point["train/doomcut/total/episodes"] for point in points] == [128 * n for n in range(1, 6)]
    assert [point["train/global_step"] for point in points] == list(range(1, 6))
    assert points[-1]["train/doomcut/total/saved_tokens_estimated"] > 0
    assert points[-1]["train/doomcut/payoff/net_gain_estimated"] > 0
    assert points[-1]["train/reward"] == pytest.approx(points[-1]["train/doomcut/reward/mean_estimated"])

    resumed = Watched(
        tiny_model, args=arguments(tmp_path, **options | {"max_steps": 6}), doomcut=cue_config(tiny_model)
    )
    resumed.train(resume_from_checkpoint=True)
    assert StopReason.ABORTED in [episode.stop_reason for episode in resumed.seen[0]]
    assert resumed.collector.metrics()["total/episodes"] == 128 * 6


def short(completion_ids, **_):
    return [-len(ids) / 100 for ids in completion_ids]


@pytest.mark.parametrize("staleness", [0, 1])
def test_lora_a_further_reward_and_staleness(tiny_model, tmp_path, staleness):
    trainer = Watched(
        tiny_model,
        short,
        arguments(tmp_path, beta=0.1),
        peft_config=LoraConfig(r=4, target_modules="all-linear"),
        doomcut=load_config(logging_all(tiny_model), [f"training.max_staleness={staleness}"]),
    )
    trainer.train()
    assert (
        max(weight.abs().max() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
        > 0.01
    )
    assert trainer.state.log_history[0]["rewards/short/mean"] < 0
    assert trainer.collector.config.engine.lora_rank == 4
    assert trainer.gate.settings.skip_below == 0  # the KL term needs every token
    gaps = [step["doomcut/sampler/logprob_gap"] for step in trainer.state.log_history[:-1]]
    assert [gap > 1e-4 for gap in gaps] == [False] + [bool(staleness)] * (len(trainer.seen) - 1)
    assert all(0 <= step - batch[0].policy_version <= staleness for step, batch in enumerate(trainer.seen, 1))


@pytest.mark.long
def test_two_steps_on_smollm2(ray_cluster, tmp_path):
    config = load_config("quickstart", ["model.warm_start=null", "limits.turns=2", "limits.reply_tokens=6"])
    trainer = Watched(
        SMOLLM,
        short,
        arguments(tmp_path, max_steps=2, per_device_train_batch_size=2, learning_rate=1e-5),
        doomcut=load_config(config, ["workers.count=1", "workers.threads=1"]),
    )
    trainer.train()
    assert [batch[0].policy_version for batch in trainer.seen] == [1, 2]
    assert np.isfinite(trainer.state.log_history[0]["grad_norm"])


@pytest.mark.slow
def test_two_ranks_share_one_collector_and_outwait_ddp_timeout(tiny_model, tmp_path):
    first, second = two_ranks.launch("collecting", tmp_path, tiny_model)
    assert (first["uses_ray"], second["uses_ray"], first["inherited"]) == (True, False, [])
    assert first["weights"] == second["weights"]
    # Groups of 2 with 3 rows on each rank: the middle group spans them.
    for ours, theirs, whole in zip(first["advantages"], second["advantages"], first["expected"], strict=True):
        assert two_ranks.direction(ours + theirs) == pytest.approx(two_ranks.direction(whole), abs=1e-5)


def test_reward_functions_see_messages_and_the_gate_learns_the_total(tiny_model, tmp_path):
    seen = []

    def bonus(prompts, completions, task, environment_reward, stop_reason, **_):
        seen.extend(zip(prompts, completions, environment_reward, strict=True))
        assert len(task) == len(stop_reason) == 16
        return [float(isinstance(completion[0]["content"], str)) for completion in completions]

    judge = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    args = arguments(tmp_path, per_device_train_batch_size=16, max_steps=1, reward_weights=[3, 0, -0.5])
    options = {"reward_processing_classes": [None, tiny_tokenizer()], "doomcut": cue_config(tiny_model)}
    trainer = Watched(tiny_model, [bonus, judge], args, **options)
    trainer.train()
    for (prompt, completion, reward), episode in zip(seen, trainer.seen[0], strict=True):
        assert prompt[-1] == {"role": "user", "content": episode.first_observation}
        assert [each["role"] for each in completion] == (["assistant", "user"] * episode.calls)[:-1]
        assert reward == episode.reward
    assert not all(episode.success for episode in trainer.seen[0])
    metrics, total = trainer.gate.metrics(), np.mean([3 - reward / 2 for *_, reward in seen])
    assert metrics["episodes/succeeded"] == sum(episode.success for episode in trainer.seen[0])
    assert metrics["reward/mean_estimated"] == pytest.approx(total, 1e-5)
    assert trainer.state.log_history[0]["reward"] == pytest.approx(total)


def test_a_reward_function_that_fails_is_called_once_and_the_workers_end(tiny_model, tmp_path):
    calls = []

    def for_flat_text(completions, **_):
        calls.append(completions)
        return [float(completion.startswith("a")) for completion in completions]

    trainer = GRPOTrainer(tiny_model, for_flat_text, arguments(tmp_path), doomcut=cue_config(tiny_model))
    closed = record(trainer.collector, "close")
    with pytest.raises(AttributeError, match="'list' object has no attribute 'startswith'"):
        trainer.train()
    assert len(calls) == len(closed) == 1
    assert trainer.gate.metrics()["episodes/total"] == 0


def test_the_tokenizer_and_its_template_reach_the_workers(tiny_model, tmp_path):
    tokenizer = tiny_tokenizer("{{ greeting }}" + CHATML)
    args = arguments(tmp_path, max_steps=1, chat_template_kwargs={"greeting": "<|stop7|>"})
    trainer = Watched(tiny_model, args=args, processing_class=tokenizer, doomcut=cue_config(tiny_model))
    trainer.train()
    assert trainer.seen[0][0].token_ids[0] == tokenizer.convert_tokens_to_ids("<|stop7|>")
    assert trainer.collector.config.model.tokenizer is None  # the vocabulary is the model's own

    model = tiny_llama(vocab_size=len(tokenizer) + 1)
    model.save_pretrained(tmp_path / "no tokenizer")
    tokenizer.add_tokens(["hello"])
    args = arguments(tmp_path, max_steps=1, chat_template_kwargs={"greeting": "hello"})
    name = str(tmp_path / "no tokenizer")
    trainer = Watched(name, args=args, processing_class=tokenizer, doomcut=cue_config(name))
    trainer.train()
    assert trainer.seen[0][0].token_ids[0] == len(tokenizer) - 1


def test_the_revision_and_remote_code_reach_the_workers(tiny_model, tmp_path):
    args = arguments(tmp_path, trust_remote_code=True, model_init_kwargs={"revision": "v2"})
    trainer = GRPOTrainer(tiny_model, args=args, doomcut=cue_config(tiny_model))
    assert trainer.collector.config.model.loading == {"revision": "v2", "trust_remote_code": True}


def test_the_correction_for_the_sampler_is_kept(tiny_model, tmp_path, caplog):
    def first_step(**changes):
        args = arguments(tmp_path, max_steps=1, max_completion_length=None, **changes)
        trainer = GRPOTrainer(tiny_model, short, args, doomcut=logging_all(tiny_model))
        rollout_func = trainer.rollout_func

        def mismatched(*given):
            rollout = rollout_func(*given)
            return rollout | {"logprobs": [[each - np.log(2) for each in row] for row in rollout["logprobs"]]}

        trainer.rollout_func = mismatched
        trainer.train()
        return trainer.state.log_history[0]

    corrected, plain = first_step(use_vllm=True), first_step()
    assert corrected["sampling/importance_sampling_ratio/mean"] == pytest.approx(2, 1e-3)
    assert corrected["grad_norm"] == pytest.approx(2 * plain["grad_norm"], 1e-3)
    assert plain["doomcut/sampler/logprob_gap"] == pytest.approx(np.log(2), 1e-3)
    assert "differ from the trainer's by 0.693 a token" in caplog.text
    assert "Setting max_completion_length=8192 in place of None" in caplog.text
    GRPOTrainer(tiny_model, args=arguments(tmp_path, use_vllm=True, top_k=5), doomcut=cue_config(tiny_model))
    assert "vllm_importance_sampling_correction is turned off" in caplog.text


def test_textcraft_is_not_run_in_place_of_a_script_s_prompts(tiny_model, tmp_path, caplog):
    def trainer(train, **options):
        return GRPOTrainer(
            tiny_model, short, arguments(tmp_path), Dataset.from_dict(train), doomcut={}, **options
        )

    for columns in ({"prompt": ["2 + 2?"]}, {"prompt": ["2 + 2?"], "task": ["math"]}):
        with pytest.raises(ValueError, match=r"train_dataset.*no `env`.*leave out doomcut="):
            trainer(columns)
        with pytest.raises(ValueError, match=r"eval_dataset.*no `env`.*leave out doomcut="):
            trainer({"task": ["slime block"]}, eval_dataset={"held out": Dataset.from_dict(columns)})
    assert trainer({"task": ["slime block"], "prompt": ["Hello"]}).collector.config.env.type == "textcraft"
    assert "never sees the column `prompt`" in caplog.text


def test_evaluate_refuses_rows_without_a_task(tiny_model, tmp_path):
    trainer = GRPOTrainer(tiny_model, args=arguments(tmp_path), doomcut=cue_config(tiny_model))
    with pytest.raises(ValueError, match="needs a column `task`"):
        trainer.evaluate(Dataset.from_dict({"prompt": ["2 + 2?", "3 + 3?"]}))


def test_options_that_the_workers_cannot_honour_are_named(tiny_model, tmp_path, caplog):
    options = {"min_p": 0.1, "repetition_penalty": 1.1, "generation_kwargs": {"num_beams": 2}}
    options |= {
        "max_tool_calling_iterations": 3,
        "vllm_structured_outputs_regex": "a+",
        "vllm_mode": "server",
    }
    options |= {"cache_implementation": "static", "max_completion_length": 64, "remove_unused_columns": True}
    GRPOTrainer(tiny_model, args=arguments(tmp_path, **options), doomcut=cue_config(tiny_model))
    assert [name for name in options if name not in caplog.text] == []
    assert caplog.text.count("has no effect") == 7


def test_options_that_bias_are_set_or_named(tiny_model, tmp_path, caplog):
    args = arguments(tmp_path, mask_truncated_completions=True, top_p=0.9, loss_type="grpo")
    trainer = GRPOTrainer(
        tiny_model, args=args, doomcut=cue_config(tiny_model) | {"sampling": {"constrain": "format"}}
    )
    assert (trainer.loss_type, trainer.scale_rewards, trainer.mask_truncated_completions) == (
        "grpo",
        "group",
        False,
    )
    for name in (
        "loss_type",
        "mask_truncated",
        "top_p",
        "sampling.constrain",
    ):
        assert name in caplog.text
    assert trainer.collector.config.sampling.top_p == 0.9


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({"train_dataset": Dataset.from_dict({"prompt": ["hello"]})}, [], "needs a column `task`"),
        ({"train_dataset": Dataset.from_dict({"task": ["slime blok"]})}, [], "no task 'slime blok'"),
        ({"tools": [short]}, [], "tools cannot be used"),
        ({}, ["sampling.temperature=0.5"], "set it there"),
        ({}, ["gate.audit_probability=0"], "audit_probability above 0"),
    ],
)
def test_mistakes_are_named(tiny_model, tmp_path, options, overrides, message):
    with pytest.raises(ValueError, match=message):
        GRPOTrainer(
            tiny_model, args=arguments(tmp_path), doomcut=load_config("small-policy", overrides), **options
        )


def test_the_recipe_trains_when_shrunk_to_a_cpu(ray_cluster, tiny_model, tmp_path, monkeypatch):
    recipe = (REPOSITORY / "examples" / "trl_grpo.py").read_text()
    for large, small in {
        "Qwen/Qwen2.5-7B-Instruct": tiny_model,
        "steps=128,": "steps=4, use_cpu=True, bf16=False,",
        "max_steps=200": "max_steps=1",
        '"bfloat16"': '"float32"',
        '"wandb"': '"none"',
        '"workers.count=4", "workers.devices=[4,5,6,7]"': (
            '"env.prompt=plain", "limits.turns=1", "limits.reply_tokens=4", "probes.layers=[1]"'
        ),
    }.items():
        assert large in recipe
        recipe = recipe.replace(large, small)
    monkeypatch.chdir(tmp_path)
    exec(recipe, {"__name__": "__main__"})
    gate = json.loads((tmp_path / "runs/trl-grpo/checkpoint-1/doomcut/gate.json").read_bytes())
    assert gate["accounts"]["episodes"] == 8
