"""What trainers save: TRL's completions, W&B's tables, prime-rl's rollouts and NeMo Gym's."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from doomcut import Gate, read_transcripts
from support.commands import invoke
from support.gates import turn


def ask(text):
    return [{"role": "user", "content": text}]


def rewards(logs):
    return [each.reward for each in logs]


CORRECT = [1.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 0.0]
FORMAT = [1.0, 1.0, 0.0, 0.0, 1.0, 1.0, 0.0, math.nan]


@pytest.fixture
def trl_log(tmp_path, monkeypatch):
    """Run TRL's own writer on two groups of four, and return the folder that it wrote."""
    trl = pytest.importorskip("trl")
    monkeypatch.setattr("transformers.Trainer.log", lambda *_: None)
    (tmp_path / "completions").mkdir()

    def log(columns, weights, step=1, extra=None, report_to=()):
        totals = np.nansum(np.array(list(columns.values())).T * weights, axis=1).reshape(2, 4)
        advantages = (totals - totals.mean(1, keepdims=True)) / (totals.std(1, keepdims=True) + 1e-4)
        call = {"type": "function", "function": {"name": "ls", "arguments": {"at": 1}}}
        called = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "x"},
        ]
        if report_to:  # W&B's table refuses messages whose keys differ.
            called = []
        trainer = object.__new__(trl.GRPOTrainer)
        vars(trainer).update(
            model=SimpleNamespace(training=True),
            accelerator=SimpleNamespace(is_main_process=True),
            args=SimpleNamespace(output_dir=tmp_path, report_to=report_to),
            state=SimpleNamespace(global_step=step),
            log_completions=True,
            log_unique_prompts=False,
            num_completions_to_print=0,
            _metrics={"train": {}},
            _logs={
                "prompt": [ask(f"Task {number // 4}") for number in range(8)],
                "completion": [[*called, *turn(f"Try {number}")] for number in range(8)],
                "rewards": columns,
                "extra": extra or {},
                "advantages": advantages.ravel().tolist(),
                "images": [],
            },
        )
        trainer.log({})
        return tmp_path / "completions"

    return log


def test_trl_with_one_reward_function(trl_log):
    extra = {"answer": list("11112222"), "task": ["math"] * 4 + ["code"] * 4}
    trl_log({"solved": CORRECT}, [1], extra=extra)
    logs = read_transcripts(trl_log({"solved": CORRECT}, [1], step=2, extra=extra))  # the same generation
    assert logs.notes[0].startswith("Read as TRL")
    assert rewards(logs) == CORRECT
    assert len({each.task for each in logs}) == 2 and logs[0].task.startswith("prompt-")
    assert logs[0].messages[1]["tool_calls"][0]["function"] == {"name": "ls", "arguments": '{"at": 1}'}


def test_trl_s_rewards_are_summed_if_its_advantages_agree(trl_log, tmp_path):
    folder = trl_log({"correct": CORRECT, "format": FORMAT}, [1, 1])
    logs = read_transcripts(folder)
    assert rewards(logs) == [2, 1, 0, 1, 2, 1, 1, 0]
    with pytest.raises(ValueError, match="each of 'correct', 'format' can reach 1 alone"):
        Gate.fit(logs)
    command = ("calibrate", folder, "--out", tmp_path / "c.json")
    assert "unclear which episodes succeeded" in invoke(*command, fails=True)
    assert "25.0%" in invoke(*command, "--success-at", 2)
    assert "50.0%" in invoke(*command, "--reward", "correct")


def test_trl_s_weights_must_be_given(trl_log):
    folder = trl_log({"correct": CORRECT, "format": FORMAT}, [1, 0.25])
    logs = read_transcripts(folder)
    assert set(rewards(logs)) == {None}
    assert "--reward 'WEIGHT*correct + WEIGHT*format'" in logs.notes[-1]
    for formula in ("correct + 0.25*format", "format * .25+1*correct", "correct + format - 0.75*format"):
        assert rewards(read_transcripts(folder, reward=formula)) == [1.25, 0.25, 0, 1, 1.25, 0.25, 1, 0]
    with pytest.raises(ValueError, match="no field is named 'style'"):
        read_transcripts(folder, reward="correct + 2*style")


def test_a_number_that_trl_only_logged_is_no_reward(trl_log):
    logs = read_transcripts(trl_log({"solved": CORRECT}, [1], extra={"answer": [3] * 4 + [7] * 4}))
    assert set(rewards(logs)) == {None}


def test_trl_s_table_as_a_spreadsheet_saves_it(write):
    rows = [
        "; Step; Prompt; Completion; Correct; Format; Advantage",
        "0;1;a;b;1;0,25;0,7",
        "1;1;a;c;0;0,25;-0,7",
    ]
    assert rewards(read_transcripts(write("a.csv", "\n".join(rows)))) == [1.25, 0.25]


def test_a_gated_run_of_trl_is_refused(trl_log, tmp_path):
    extra = {"doomcut_aborted": [number == 7 for number in range(8)]}
    folder = trl_log({"solved": FORMAT}, [1], extra=extra)
    assert [each.aborted for each in read_transcripts(folder)] == extra["doomcut_aborted"]
    assert "a gate cut 1 of these" in invoke("evaluate", folder, "--out", tmp_path / "out", fails=True)


def test_wandb_s_table_is_read_as_the_parquet_file_is(trl_log, tmp_path):
    import wandb

    with wandb.init(dir=tmp_path):
        folder = trl_log({"solved": FORMAT}, [1], report_to=["wandb"])
    [table] = (tmp_path / "wandb").glob("offline-*/files/media/table/*.json")
    for path in (table, tmp_path):
        read = [(each.task, each.reward, each.messages) for each in read_transcripts(path)]
        assert read == [(each.task, each.reward, each.messages) for each in read_transcripts(folder)]


def test_verl_s_table_of_samples_side_by_side(write):
    columns = ["step", "input_1", "output_1", "score_1", "input_2", "output_2", "score_2"]
    logs = read_transcripts(write("a.json", {"columns": columns, "data": [[5, "a", "b", 1, "c", "d", 0]]}))
    assert [(each.reward, each.group) for each in logs] == [(1, "5"), (0, "5")]
    with pytest.raises(ValueError, match="row 1 of the table must have a cell for each of 7"):
        read_transcripts(write("a.json", {"columns": columns, "data": [[5]]}))


def test_prime_rl_s_steps_environments_and_validation(write, tmp_path):
    def row(env, reward):
        return {"example_id": 0, "env_name": env, "prompt": ask(env), "completion": turn(), "reward": reward}

    for step in (1, 2):
        write(f"rollouts/step_{step}/train_rollouts.jsonl", [row("maths", 0), row("code", 0)])
        write(f"rollouts/step_{step}/eval_rollouts.jsonl", [row("maths", 1)])
        write(f"evals/step_{step}/maths/results.jsonl", [row("maths", 1)])
    logs = read_transcripts(tmp_path)
    assert [(each.task, each.group, each.reward) for each in logs] == [
        (task, step, 0) for step in "12" for task in ("maths/0", "code/0")
    ]
    assert "validation are left out" in logs.notes[-1]
    [episode] = read_transcripts(tmp_path / "rollouts/step_2/eval_rollouts.jsonl")
    assert (episode.group, episode.reward) == ("2", 1)


@pytest.mark.parametrize("given", [ask("Count."), "Count."])
def test_responses_items(read, given):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Four."}]}
    output = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
        {"type": "function_call", "call_id": "c", "name": "stock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "4"},
        said,
    ]
    row = {"responses_create_params": {"input": given, "instructions": "Be."}, "_ng_task_index": 3}
    response = {"object": "response", "usage": {"output_tokens": 9}}
    long, short = read(*(row | {"response": response | {"output": each}} for each in (output, [said])))
    assert [each["role"] for each in long.messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert (long.task, short.messages[-1]["usage"]) == ("3", {"completion_tokens": 9})
    assert len(read({"input": given, "output": output})[0].messages) == 4
    assert len(read({"items": [*ask("Count."), *output]})[0].messages) == 4


def test_opentelemetry_s_parts_are_read_and_its_spans_are_refused(read):
    messages = [
        {"role": role, "parts": [{"type": "text", "content": role}]} for role in ("user", "assistant")
    ]
    assert [each["content"] for each in read({"messages": messages})[0].messages] == ["user", "assistant"]
    span = {"gen_ai.input.messages": json.dumps(messages[:1]), "gen_ai.output.messages": messages[1:]}
    for record in (span, {"name": "chat", "attributes": span}):
        with pytest.raises(ValueError, match="OpenTelemetry span"):
            read(record)


def test_success_apart_from_the_reward(read):
    def logs(*pairs, **options):
        rows = [{"messages": turn(), "reward": reward, "success": success} for reward, success in pairs]
        return [each.success for each in read(*rows, **options)]

    assert logs((0.7, True), (1.1, False), (0, False)) == [True, False, False]
    assert logs((0.7, True), (0, False), reward="reward") == [None, None]
    assert logs((1, True), (0, True), (0, False)) == [None] * 3  # It says only that nothing crashed.
