"""A plain taskset for verifiers: tool calls after a few-shot prompt, and the task's own rewards."""

import verifiers.v1 as vf

__all__ = ["Lookups"]


class LookupData(vf.TaskData):
    unfinished: str = "0"
    """What the reward function makes of a trace without an answer."""


class Lookup(vf.Task[LookupData]):
    @vf.reward(weight=2)
    async def answered(self, trace):
        return 1.0 if trace.last_reply == "done" else float(self.data.unfinished)

    @vf.reward
    async def style(self):
        return 0.25


class Lookups(vf.Taskset[Lookup]):
    def load(self):
        shots = [("user", "An example."), ("assistant", "Its answer."), ("user", "Now look it up.")]
        prompt = [{"role": role, "content": text} for role, text in shots]
        return [Lookup(LookupData(prompt=prompt), self.config.task)]
