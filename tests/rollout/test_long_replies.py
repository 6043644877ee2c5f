"""`gate.every_tokens`: decisions inside a reply, on examples/reasoning."""

import json
from dataclasses import replace

import numpy as np
import pytest

from doomcut.rollout import Collector, EpisodeSpec, StopReason, TurnStatus, load_config, read_episodes
from doomcut.rollout.metrics.tax import TaxTally
from doomcut.rollout.trainers import TrainingCollector, gae, grpo_advantages, make_batch
from support import REPOSITORY
from support.chains import THINKER, save_chain
from support.commands import invoke
from support.engines import ON_CPU
from support.gates import flags_from
from support.tracking import wandb_points

EVERY = 4


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return save_chain(tmp_path_factory.mktemp("thinker"), THINKER)


@pytest.fixture
def settings(thinker, monkeypatch):
    monkeypatch.chdir(REPOSITORY / "examples" / "reasoning")
    sizes = f"gate.every_tokens={EVERY}", "limits.reply_tokens=48", "limits.context_tokens=256"
    return [f"model.name={thinker}", "runtime=local", *sizes]


def played(collector, count):
    task = collector.config.env.task_names()[0]
    return list(collector.play([EpisodeSpec(task, visit) for visit in range(count)], in_order=True))


def test_the_example_aborts_inside_its_one_reply(settings, tmp_path):
    sizes = "calibration.episodes=400", "calibration.splits=1", "episodes=200"
    invoke("run", "job.yaml", *settings, *sizes, "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["heldout/recall"] > 0.75
    assert summary["heldout/saved_fraction"] > 0.4
    aborted = [each for each in read_episodes(tmp_path) if each.stop_reason == StopReason.ABORTED]
    assert len(aborted) == summary["episodes/aborted"] > 40
    for episode in aborted:
        assert (episode.turns, episode.reward) == (1, None)
        assert episode.generated_tokens == EVERY * episode.flag_round
    assert summary["calls/total"] == 200 - len(aborted)
    assert sum(value for key, value in summary.items() if key.startswith("aborts/round_")) == len(aborted)
    logged = wandb_points(tmp_path)[-1]
    assert logged["episodes/aborted"] == len(aborted)
    assert logged["saved/tokens_estimated"] > 0
    doomed = next(each for each in aborted if " hmm hmm" in each.steps[0].action)  # a few are lost successes
    assert " hmm hmm" in invoke("show", tmp_path, doomed.spec.episode_id)

    for other in ("8", "null"):
        with pytest.raises(ValueError, match=r"gate\.every_tokens is .*, but was 4"):
            Collector(
                load_config("job.yaml", [*settings, f"gate.every_tokens={other}"]), tmp_path / "cascade.json"
            )


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def test_the_text_is_that_of_a_run_without_pauses_up_to_the_abort(settings, engine):
    options = [f"engine.type={engine}", f"engine.options={json.dumps(ON_CPU)}", "gate.audit_probability=0.5"]
    with Collector(load_config("job.yaml", settings + options)) as collector:
        collector.set_gate(flags_from(2).cascade)
        gated = played(collector, 12)
        collector.set_gate(None, "off")
        plain = played(collector, 12)
    assert {each.calls for each in plain} == {1}
    assert {(each.stop_reason == StopReason.ABORTED, each.audited) for each in gated} >= {(1, 0), (0, 1)}
    for ours, whole in zip(gated, plain, strict=True):
        if ours.stop_reason == StopReason.ABORTED:
            assert ours.token_ids == whole.token_ids[: whole.steps[0].start + 2 * EVERY]
        else:
            assert (ours.token_ids, ours.reward, ours.messages) == (
                whole.token_ids,
                whole.reward,
                whole.messages,
            )


def test_advantages_change_at_the_token_where_the_flag_fell(settings):
    config = load_config("job.yaml", [*settings, "gate.audit_probability=0.5"])
    with Collector(config, flags_from(2).cascade) as collector:
        [group] = collector.groups(config.env.task_names()[:1], size=24)
    batch = make_batch([group])
    audits = [row for row, episode in enumerate(group.episodes) if episode.audited]
    assert len(audits) > 2
    for row in audits:
        sampled, flag = batch.loss_mask[row], 2 * EVERY
        for advantages in (grpo_advantages(batch), gae(batch, np.zeros(batch.loss_mask.shape) + 0.5)[0]):
            assert np.flatnonzero(np.diff(advantages[row, sampled])).tolist() == [flag - 1]
        assert batch.token_weights[row, sampled].tolist() == [1] * flag + [2] * (sampled.sum() - flag)


def test_an_online_gate_learns_to_stop_a_single_reply_and_keeps_the_mean_reward(settings):
    config = load_config("job.yaml", [*settings, "training.guarantee=expected", "probes.scorer=combined"])
    tasks = config.env.task_names()[:3]
    with TrainingCollector(config) as collector:
        batches = [make_batch(collector.collect(tasks, size=32)) for _ in range(8)]
        metrics = collector.metrics()
        [held_out] = collector.validate(tasks[:1], size=8)
    assert metrics["total/aborted"] > 100
    assert np.mean([batch.estimated_rewards for batch in batches]) == pytest.approx(0.5, abs=0.07)
    assert {episode.calls for episode in held_out.episodes} == {1}


def test_every_piece_of_a_wasted_reply_counts_in_the_tax_as_one_call(settings):
    with Collector(load_config("job.yaml", [*settings, "limits.reply_tokens=10"])) as collector:
        episodes, metrics = played(collector, 20), collector.metrics()
    cut = [episode for episode in episodes if episode.steps[-1].status == TurnStatus.CUT_OFF]
    assert {tuple(turn.tokens for turn in episode.steps) for episode in cut} == {(4, 4, 2)}
    assert (metrics["calls/total"], metrics["calls/productive"]) == (20, 20 - len(cut))
    assert metrics["tax/computed_tokens"] == sum(10 + episode.prefilled_tokens for episode in cut)
    tally = TaxTally()
    tally.add(replace(cut[0], steps=cut[0].steps[:2]))
    assert (tally.spent.calls, tally.spent.generated) == (0, 8)


def test_what_cannot_pause_is_refused(settings):
    with pytest.raises(ValueError, match=r"less than limits\.reply_tokens"):
        load_config("job.yaml", [*settings, "gate.every_tokens=48"])
    custom = ["engine.type=custom", "engine.factory=support.instant:InstantEngine"]
    with (
        Collector(load_config("job.yaml", settings + custom)) as collector,
        pytest.raises(ValueError, match="needs an engine that pauses"),
    ):
        played(collector, 1)
    cascade = flags_from(1).cascade
    conditions = {key: value for key, value in collector.conditions.items() if key != "gate.every_tokens"}
    with pytest.raises(ValueError, match=r"gate\.every_tokens is 4, but was None"):
        Collector(collector.config, cascade.model_copy(update={"conditions": conditions}))
