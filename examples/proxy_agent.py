"""An agent on the official `openai` client, gated by the proxy. It plays "guess my number" with a tool.

doomcut serve --upstream http://127.0.0.1:8000/v1 --out runs/proxy --abort
python examples/proxy_agent.py --model Qwen/Qwen3-4B
"""

import argparse
import asyncio
import json
import os
import uuid

import openai

PROMPT = "I am thinking of a number from 1 to 100. Find it with the tool `guess`."
NUMBER = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
TOOLS = [{"type": "function", "function": {"name": "guess", "parameters": NUMBER}}]
TURNS = 10


def guess(arguments: str, secret: int) -> str:
    try:
        number = int(json.loads(arguments)["number"])
    except (ValueError, TypeError, KeyError):
        return "Error: `number` must be an integer."
    return "Correct." if number == secret else "Higher." if number < secret else "Lower."


async def play(client: openai.AsyncOpenAI, model: str, secret: int) -> float:
    """Nothing in here knows of doomcut."""
    messages = [{"role": "user", "content": PROMPT}]
    for _ in range(TURNS):
        completion = await client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        messages.append(reply := completion.choices[0].message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            if (answer := guess(call.function.arguments, secret)) == "Correct.":
                return 1.0
            messages.append({"role": "tool", "tool_call_id": call.id, "content": answer})
    return 0.0


async def episode(client: openai.AsyncOpenAI, model: str, secret: int, group: str) -> str:
    name = uuid.uuid4().hex
    names = {"X-Doomcut-Episode": name, "X-Doomcut-Task": f"number-{secret}", "X-Doomcut-Group": group}
    try:
        reward = await play(client.with_options(default_headers=names), model, secret)
    except openai.BadRequestError as error:
        if error.code != "doomcut_aborted":
            raise
        reward = None
    await client.post("/doomcut/reward", body={"episode": name, "reward": reward}, cast_to=object)
    return name


async def main(url: str, model: str, groups: int) -> None:
    async with openai.AsyncOpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY", "none")) as client:
        for group in range(groups):
            secret, name = group % 100 + 1, uuid.uuid4().hex
            names = await asyncio.gather(*(episode(client, model, secret, name) for _ in range(8)))
            result = await client.post("/doomcut/advantages", body={"episodes": names}, cast_to=object)
            # A trainer would now learn from result["advantages"], which has a number for each reply.
            aborted = sum(outcome["aborted"] for outcome in result["outcomes"])
            mean = sum(outcome["corrected_reward"] for outcome in result["outcomes"]) / len(names)
            print(f"group {group}: {aborted} aborted, mean corrected reward {mean:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--url", default="http://127.0.0.1:8400/v1", help="The proxy's address.")
    parser.add_argument("--model", required=True)
    parser.add_argument("--groups", type=int, default=100)
    asyncio.run(main(**vars(parser.parse_args())))
