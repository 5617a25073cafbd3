"""Begin greedy streams through the official clients, and read each in a thread of its own."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai


def begin(url, model, api, text, tokens, **options):
    """Return once the stream has begun. The returned function waits for its end, and gives its text and counts."""
    request = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": tokens, "stream": True}
    settings = {"api_key": "none", "max_retries": 0, "timeout": 60}
    request["extra_body"] = {"temperature": 0} | options
    if api == "messages":
        stream = anthropic.Anthropic(base_url=url, **settings).messages.create(**request)
    else:
        client = openai.OpenAI(base_url=f"{url}/v1", **settings)
        stream = client.chat.completions.create(**request, stream_options={"include_usage": True})
    first = next(stream)

    def finish_message():
        events = list(stream)
        deltas = [event.delta for event in events if event.type == "content_block_delta"]
        text = "".join(getattr(delta, "text", None) or getattr(delta, "thinking", "") for delta in deltas)
        assert events[-1].type == "message_stop"
        return text, events[-2].usage.output_tokens

    def finish_chat():
        *chunks, last = stream
        deltas = [chunk.choices[0].delta for chunk in chunks]
        assert {chunk.id for chunk in (*chunks, last)} == {first.id}
        text = "".join((getattr(delta, "reasoning", None) or "") + (delta.content or "") for delta in deltas)
        return text, last.usage.completion_tokens, last.usage.prompt_tokens

    return ThreadPoolExecutor(1).submit(finish_message if api == "messages" else finish_chat).result
