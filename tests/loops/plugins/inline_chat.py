"""A harness for verifiers that chats from this process. Its own start a program for every segment."""

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.runtimes import ProgramResult

__all__ = ["InlineChat"]


class InlineChat(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        """It answers each tool call with the call's own arguments."""
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        text = isinstance(prompt, str)
        messages += [{"role": "user", "content": prompt}] if text else map(message_to_wire, prompt)
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {secret}"}) as http:
            while True:
                body = {"model": ctx.model, "messages": messages}
                async with http.post(f"{endpoint}/chat/completions", json=body) as response:
                    if not response.ok:
                        return ProgramResult(exit_code=1, stdout="", stderr=await response.text())
                    reply = (await response.json())["choices"][0]["message"]
                if not (calls := reply.get("tool_calls")):
                    return ProgramResult(exit_code=0, stdout="", stderr="")
                results = ({"tool_call_id": c["id"], "content": c["function"]["arguments"]} for c in calls)
                messages += [reply, *({"role": "tool", **each} for each in results)]
