"""Gates whose verdicts are known, and a simulated agent for gates that learn."""

import math

from doomcut import Gate, Outcome
from doomcut.calibration import Cascade
from doomcut.calibration.methods.paper import RoundRule
from doomcut.probes.history import Past


def flags_from(turn, layer=None, **settings):
    """It scores everything 0.75, and flags from this turn on. A layer's activation has the width 2."""
    scorer = {"features": ["round"], "head": {"weights": [[0, math.log(3)]], "regularisation": 1}}
    if layer:
        scorer = {"layer": layer, "probe": {"weights": [[0, 0, math.log(3)]], "regularisation": 1}}
    rule = RoundRule(thresholds=(None,) * (turn - 1) + (0.5,) * 30)
    return Gate.load(
        Cascade(method="paper", promise="pool", recall=0.9, rule=rule, scorer=scorer), **settings
    )


def turn(reply="go", answer="ok", **fields):
    return [{"role": "assistant", "content": reply, **fields}, {"role": "user", "content": answer}]


def transcript(rng, task="task", rewards=(0, 1)):
    """A failure runs for longer, and meets more errors. The agent acts through tool calls."""
    wins, messages = rng.random() < 0.4, [{"role": "user", "content": "Do it."}]
    for number in range(rng.integers(2, 5) if wins else 8):
        call = {"id": str(number), "function": {"name": "look", "arguments": f'{{"at": {rng.integers(99)}}}'}}
        answer = "Error: no such thing" if rng.random() < (0.1 if wins else 0.7) else "You see it."
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(number), "content": answer})
    return {"task": task, "reward": rewards[wins], "messages": messages}


def run(gate, log, signals=lambda: {}, **start):
    """A logged episode as if it were live."""
    session, messages = gate.start(log["task"], **start), log["messages"]
    for end in range(3, len(messages), 2):
        if session.check(messages[:end], **signals()).stop:
            return session.finish(None, messages[:end])
    return session.finish(log["reward"], messages)


def worded(rng, task, wins, clue=True, turns=6):
    """All episodes are alike in length, errors and repeats. With `clue`, one word tells their outcome."""
    messages = [{"role": "user", "content": "Do it."}]
    for number in range(turns):
        word = ("sunny" if wins else "murky") if clue and number == 1 else "plain"
        messages += turn(f"step {rng.integers(1000, 9999)}", f"It is {word}, {rng.integers(1000, 9999)}.")
    return {"task": task, "reward": float(wins), "messages": messages}


def settle(gate, settled):
    """Return a copy of the gate to which these tasks have always failed, while another has varied."""
    state = gate.snapshot()
    for task in settled:
        state.history.add(task, -1, Past(episodes=10**4, rewarded=10**4))
    for number in range(64):
        outcome = Outcome(task="another", turns=1, reward=number % 2, success=bool(number % 2))
        state.choice.add(outcome, [1], Past())
    return Gate.load(state)
