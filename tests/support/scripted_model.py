"""A model server on loopback, with OpenAI's chat route and vLLM's route for token ids."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def byte_tokenizer():
    """Made here, since `support.models` needs torch."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE(dict(zip(symbols, range(256), strict=True)), []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE)


@contextmanager
def serving(policy):
    """`policy` takes the messages, and returns a reply's fields. Yields the base URL."""
    tokenizer = byte_tokenizer()

    def answer(body):
        if "messages" in body:
            message = {"role": "assistant", **policy(body["messages"])}
            usage = {"prompt_tokens": 50, "completion_tokens": 7, "total_tokens": 57}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            return {"id": "1", "object": "chat.completion", "created": 0, "model": "any"} | {
                "choices": [choice],
                "usage": usage,
            }
        found = re.findall(r"<\|(\w+)\|>(.*?)<\|end\|>", tokenizer.decode(body["token_ids"]), re.DOTALL)
        reply = policy([{"role": role, "content": content} for role, content in found])
        ids = tokenizer.encode(reply["content"] + "<|end|>")
        logprobs = {"content": [{"token": f"token_id:{each}", "logprob": -0.5} for each in ids]}
        return {"choices": [{"token_ids": ids, "logprobs": logprobs, "finish_reason": "stop"}]}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            text = json.dumps(answer(body) if body else {"data": []}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(text)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}/v1"
        finally:
            http.shutdown()
