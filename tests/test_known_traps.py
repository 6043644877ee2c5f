"""Each of these faults has broken another rollout system. Its tests must not go missing."""

import re

from support import REPOSITORY

TRAPS = {
    "A reply's ids change when it is decoded and encoded again": [
        "test_the_sampled_ids_are_the_ids_stored_and_prompted_with"
    ],
    "A chat template drops or opens a thinking block": [
        "test_thinking_stays_in_the_conversation",
        "test_parse_action",
    ],
    "A full context crashes, or a length stop counts as a parse error": [
        "test_each_limit_has_its_own_stop_reason",
        "test_a_length_stop_is_not_a_parse_error_nor_a_rejection",
    ],
    "One straggler sets the step time": ["test_freed_slots_refill_around_a_straggler"],
    "Taking the first episodes to finish favours short ones": [
        "test_groups_come_in_the_order_they_started_and_share_a_prompt"
    ],
    "An abort does not reach the environment or the engine": [
        "test_an_abort_closes_the_environment",
        "test_an_abort_ends_its_request_and_no_other",
    ],
    "One failed sample discards its group": [
        "test_errors_are_retried_for_each_sample_and_are_never_a_reward"
    ],
    "Masked rows or incomplete groups move a baseline": ["test_errors_and_odd_groups"],
    "A stuck sample hangs training": [
        "test_an_episode_has_a_deadline",
        "test_a_worker_that_stops_answering_is_replaced",
    ],
    "Sessions stay open, each with its own catalogue": [
        "test_endings_are_told_apart_and_the_environment_is_closed",
        "test_episodes_share_one_catalogue",
    ],
    "A failing `close()` ends the run": ["test_a_failing_close_is_counted_and_costs_nothing"],
    "W&B drops points that come out of order": [
        "test_wandb_gets_what_the_jsonl_gets_and_the_cascade",
        "test_training_with_aborts_validation_wandb_and_a_resume",
    ],
    "A task id that the data lacks crashes a reset": [
        "test_misuse_is_refused",
        "test_mistakes_are_named_and_leave_nothing_behind",
    ],
    "Tasks are impossible, or differ between machines": [
        "test_the_solver_solves_every_goal_with_listed_commands",
        "test_tasks_are_the_same_under_any_hash_seed",
    ],
    "Scores come from another catalogue than assumed": ["test_a_run_s_conditions_tell_catalogues_apart"],
    "Installing downgrades the trainer's torch": ["test_a_trainer_s_libraries_have_no_upper_bound"],
}


def test_every_known_trap_has_its_tests():
    source = "".join(path.read_text() for path in (REPOSITORY / "tests").rglob("test_*.py"))
    named = {name for tests in TRAPS.values() for name in tests}
    assert named - set(re.findall(r"def (test_\w+)", source)) == set()
