"""Names that are used again while their episode is open, or after it was lost."""

import pytest

from doomcut import read_transcripts
from support.proxy import assistant, completion, proxied, user

PROMPT = "Find the key and open the door of the cellar, in the sandbox box-17."
NO_TASK = {"X-Doomcut-Task": ""}


def system(text):
    return {"role": "system", "content": text}


def play(client, turns, opening=None, scratchpad=False, **options):
    """Return the status of the last request."""
    messages = list(opening or [user(PROMPT)])
    for turn in range(turns):
        response = client.ask("a", *messages, **options)
        if not response.is_success:
            break
        reply = response.json()["choices"][0]["message"]
        if scratchpad:
            messages = [user(f"{messages[0]['content']}\n{reply['content']}\nroom {turn}")]
        else:
            messages += [reply, user(f"room {turn}")]
    return response.status_code


RESTARTS = {
    "the same prompt": ({}, {}),
    "no task": ({"headers": NO_TASK}, {"headers": NO_TASK}),
    "a retry": ({}, {"headers": {"X-Stainless-Retry-Count": "1"}}),
    "a growing prompt": ({"scratchpad": True}, {"scratchpad": True}),
    "another sandbox": ({}, {"opening": [user(PROMPT.replace("box-17", "f3a9"))]}),
    "another time": (
        {"opening": [system("It is 10:15."), user(PROMPT)]},
        {"opening": [system("It is 11:40."), user(PROMPT)]},
    ),
    "examples": ({"opening": [user("q"), assistant("a"), user(PROMPT)]},) * 2,
    "another task": ({}, {"opening": [user("Sort it.")], "headers": {"X-Doomcut-Task": "other"}}),
    "another group": ({"headers": {"X-Doomcut-Group": "1"}}, {"headers": {"X-Doomcut-Group": "2"}}),
    "another attempt": (
        {"headers": {"X-Doomcut-Attempt": "1"}},
        {"headers": {"X-Doomcut-Attempt": "2"}, "opening": [user("Sort it.")]},
    ),
}


@pytest.mark.parametrize(("first", "second"), RESTARTS.values(), ids=RESTARTS)
def test_an_agent_that_starts_again_begins_a_new_episode(client, out, first, second):
    play(client, 2, **first)
    assert play(client, 3, **second) == 200
    assert client.reward("a", 1).json()["turns"] == 3
    assert client.metrics()["episodes/lost"] == 1
    stored = [
        (each.reward, sum(m["role"] == "assistant" for m in each.messages)) for each in read_transcripts(out)
    ]
    assert stored == [(None, 2), (1, 3)]


@pytest.mark.parametrize(
    "opening",
    [
        [user(f"{PROMPT} The key is not in the hall.")],
        [user(PROMPT), user("The key is not in the hall.")],
        [user("Summary: the key is not in the hall.")],
        [user("You said: reply 3")],
        [system("You grade answers."), user("Is this right?")],
    ],
    ids=range(5),
)
def test_a_compacted_history_or_a_sub_agent_goes_on_in_the_episode(client, opening):
    play(client, 3)
    assert play(client, 2, opening) == 200
    assert client.reward("a", 1).json()["turns"] == 5


@pytest.mark.parametrize(
    "opening",
    [[user(PROMPT)], [user(PROMPT.replace("17", "18"))], [user(PROMPT), user("Use the format.")]],
    ids=["the same prompt", "another sandbox", "a reminder"],
)
def test_a_first_turn_that_the_agent_gave_up_does_not_count(client, out, opening):
    play(client, 1)
    play(client, 3, opening)
    assert client.reward("a", 1).json()["turns"] == 3
    messages = read_transcripts(out)[-1].messages
    assert messages[: len(opening)] == opening
    assert messages[len(opening)]["content"] == "reply 2"


def test_a_growing_prompt_that_leaves_out_the_replies_may_start_again(client):
    for rooms in (0, 1, 2, 0, 1):
        client.ask("a", user(PROMPT + " An empty room." * rooms))
    assert client.reward("a", 1).json()["turns"] == 2


def test_a_first_prompt_that_was_refused_is_not_the_one_stored(model, client, out):
    model.answers({"error": "too long"}, status=400)
    play(client, 1)
    del model.respond
    play(client, 2, [user("Open it.")])
    assert client.reward("a", 1).json()["turns"] == 2
    assert read_transcripts(out)[0].messages[0] == user("Open it.")


def test_equal_episodes_under_one_name_are_not_copies(model, client, out):
    model.answers(completion({"content": "look"}))
    for _ in range(6):
        play(client, 2)
        client.reward("a", 1)
    assert len(read_transcripts(out)) == 6


def test_an_agent_without_a_history_may_come_back_to_its_first_observation(client):
    for square in (0, 1, 2, 0, 1):
        client.ask("a", user(f"You are on square {square}."))
    assert client.reward("a", 1).json()["turns"] == 5


def test_what_could_be_either_is_refused_unless_the_attempt_is_named(client):
    play(client, 3)
    refused = client.ask("a", user("Sort it."))
    assert (refused.status_code, refused.json()["error"]["code"]) == (409, "doomcut_name_in_use")
    assert "X-Doomcut-Attempt" in refused.text
    assert client.reward("a", 1).json()["turns"] == 3

    for opening in (PROMPT, "Sort it.", PROMPT + " "):
        assert play(client, 2, [user(opening)], headers={"X-Doomcut-Attempt": "1"}) == 200
    assert client.reward("a", 1).json()["turns"] == 6


@pytest.mark.parametrize(("task", "status"), [("task", 410), ("other", 200)])
def test_two_live_agents_with_one_name_are_not_merged(client, task, status):
    history = [user(PROMPT), assistant("reply 1"), user("room 0")]
    play(client, 2)
    client.ask("a", user(PROMPT), headers={"X-Doomcut-Task": task})
    assert client.ask("a", *history, assistant("reply 2"), user("room 1")).status_code == 409
    assert client.reward("a", 1).status_code == status


def test_the_rest_of_a_lost_episode_is_not_taken_for_a_new_one(model, out):
    with proxied(model.url, out) as client:
        play(client, 3, scratchpad=True)
    with proxied(model.url, out) as client:
        assert client.ask("a", user(f"{PROMPT}\nreply 1\nroom 0\nand so on")).is_success
        assert client.metrics()["proxy/open_episodes"] == 0
        play(client, 2, scratchpad=True)
        assert client.reward("a", 1).json()["turns"] == 2


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_name_that_is_not_ascii(client, encoding):
    client.ask("é".encode(encoding), user("go"), headers={"X-Doomcut-Task": "tâche".encode(encoding)})
    assert client.reward("é", 1).json()["task"] == "tâche"
