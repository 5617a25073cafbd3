"""This module serves an OpenAI endpoint with known speeds. A word is a token, and a chunk holds several."""

import json
import math
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Paced:
    tok_s: float = 200
    prefill_tok_s: float = 4000
    chunks: tuple = (3, 1, 4)
    slots: int = 64
    running_usage: bool = True
    usage: bool = True
    strict: bool = False
    """A strict server offers only chat, as OpenAI's does, and refuses tools and vLLM's `ignore_eos`."""
    key: str | None = None
    context: int = 4096
    cut_from: float = math.inf
    """Streams break off from this request on."""
    quirk: str = ""
    """This names how replies differ from vLLM's, from request `quirk_from` on."""
    quirk_from: int = 0
    answers: dict = field(default_factory=dict)
    """This maps a prompt to the message that answers it."""
    noise: float = 0
    pages: dict = field(default_factory=dict)
    requests: int = 0
    prompt_tokens: int = 0

    def __enter__(self):
        self.free_slots = threading.Semaphore(self.slots)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.paced, self.url = self, f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def logprobs(self, words, top_k):
        def top(index, word):
            shift = self.noise * (zlib.crc32(f"{index}".encode()) % 4 == 0)
            logits = {word: 2 - shift, **{f"other{rank}": 1 - rank for rank in range(top_k - 1)}}
            total = math.log(sum(map(math.exp, logits.values())) + 0.1)
            return {token: logit - total for token, logit in logits.items()}

        tops = [None, *(top(*each) for each in enumerate(words[1:]))]
        given = [each and each[word] for each, word in zip(tops, words, strict=True)]
        return {"tokens": words, "token_logprobs": given, "top_logprobs": tops}


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass

    def send(self, status, body=None):
        self.send_response(status)
        self.end_headers()
        if body is not None:
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def event(self, **data):
        self.wfile.write(f"data: {json.dumps(data, ensure_ascii=False)}\r\n\r\n".encode())

    def do_GET(self):
        paced = self.server.paced
        pages = {
            "/v1/models": {"data": [{"id": "paced <b>|", "max_model_len": paced.context}]},
            "/metrics": f"vllm:prompt_tokens_total {paced.prompt_tokens}\n",
        } | paced.pages
        if paced.key and self.headers["authorization"] != f"Bearer {paced.key}":
            return self.send(401, {})
        return self.send(200, pages[self.path]) if pages.get(self.path) else self.send(404, "Not found")

    def do_POST(self):
        paced, request = self.server.paced, json.loads(self.rfile.read(int(self.headers["content-length"])))
        text = request.get("prompt") or request["messages"][-1]["content"]
        words, paced.requests = text.split(), paced.requests + 1
        if paced.strict and request.keys() & {"prompt", "ignore_eos", "tools"}:
            return self.send(400, {"error": {"message": f"No, {self.headers['authorization']} at 10.1.2.3:80"}})
        if len(words) + request["max_tokens"] > paced.context:
            return self.send(400, {"error": {"message": "too long"}})
        quirk = paced.quirk if paced.requests >= paced.quirk_from else ""
        if quirk in ("429", "500"):
            return self.send(int(quirk), {"error": {"message": "gpu-box is busy"}})
        if request.get("stream") and quirk != "plain JSON":
            self.send(200)
            with paced.free_slots:
                return self.stream(paced, request, len(words), quirk)
        if "messages" in request:
            choice = {"message": paced.answers.get(text, {"content": "Answer: 0"})}
            choice["finish_reason"] = choice["message"].get("finish_reason", "stop")
        elif request.get("echo"):
            choice = {"logprobs": paced.logprobs([*words, "next"], request["logprobs"])}
        else:
            choice = {"text": "".join(f" w{index}" for index in range(request["max_tokens"]))}
        return self.send(200, {"choices": [choice], "usage": {"prompt_tokens": len(words)}})

    def stream(self, paced, request, prompt, quirk):
        def usage(wanted=True):
            return {"prompt_tokens": prompt, "completion_tokens": sent} if wanted and paced.usage else None

        sent, index, cut = 0, 0, paced.requests >= paced.cut_from
        first_s = time.monotonic() + prompt / paced.prefill_tok_s
        if quirk == "buffered":
            time.sleep(0.15)
            self.wfile = self.connection.makefile("wb", 1 << 20)
        running = paced.running_usage and request["stream_options"].get("continuous_usage_stats")
        self.event(choices=[{"delta": {"role": "assistant", "content": ""}}], usage=usage(running))
        self.wfile.write(b": keep-alive\n\n")
        paced.prompt_tokens += prompt
        while sent < request["max_tokens"]:
            size = min(paced.chunks[index % len(paced.chunks)] if index else 1, request["max_tokens"] - sent)
            sent, index = sent + size, index + 1
            time.sleep(max(0, first_s + (sent - 1) / paced.tok_s - time.monotonic()))
            text, last = "w\N{LINE SEPARATOR}" * size, "length" if sent == request["max_tokens"] else None
            piece = {"text": text} if "prompt" in request else {"delta": {"content": text}}
            self.event(choices=[piece | {"finish_reason": last}], usage=usage(running))
            if quirk == "stall":
                self.rfile.read()
                return
            if cut and not last:
                return
        self.event(choices=[], usage=usage())
        self.wfile.write(b"data: [DONE]\n\n")
