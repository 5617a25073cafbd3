"""Extends vLLM's engine client to count each call's tokens in its `Meter`, and to stop a dry run before the engine."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.v1.engine.async_llm import AsyncLLM

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.replica.meter import METER


class MeteredLLM(AsyncLLM):
    async def generate(self, prompt: Any, *args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
        meter, counted = METER.get(), False
        meter.prompt += extract_prompt_len(self.model_config, prompt)
        meter.on_prompt()
        if meter.dry_run:
            await asyncio.Future()  # The router hangs up once it has the count.
        try:
            async with aclosing(super().generate(prompt, *args, **kwargs)) as outputs:
                async for output in outputs:
                    if not counted:
                        meter.cached += output.num_cached_tokens or 0
                        meter.started = counted = True
                    # vLLM's app asks for deltas, or else for one final output.
                    meter.generated += sum(len(choice.token_ids) for choice in output.outputs)
                    yield output
        except Exception as error:
            # In a stream, vLLM would report this under status 200.
            info = create_error_response(error).error
            meter.error = APIError(info.code, info.message, info.param)
            raise
