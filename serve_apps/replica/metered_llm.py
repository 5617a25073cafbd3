"""Extends vLLM's engine client to check each request, and to count and record each call's tokens in its `Meter`."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any

from vllm.entrypoints.serve.exception_handling.error_response import create_error_response
from vllm.renderers.inputs.preprocess import extract_prompt_len
from vllm.v1.engine.async_llm import AsyncLLM

from rigserve.serve_apps.protocol.errors import APIError
from rigserve.serve_apps.protocol.spans import Spans
from rigserve.serve_apps.replica.checks.limits import CheckedInputProcessor
from rigserve.serve_apps.replica.checks.sandbox import Sandbox
from rigserve.serve_apps.replica.meter import METER, Meter
from rigserve.serve_apps.replica.prefixes import report_progress, spans_of
from rigserve.serve_apps.replica.replay import Replay, can_continue, cannot_continue, record

_GRAMMAR_FAILED = (
    "The grammar or schema ended the answer. It allowed no token that the other settings allow, "
    "or it passed the limit on the time that it may take for each token."
)
_REPLAY: ContextVar[Replay | None] = ContextVar("replay", default=None)


class MeteredLLM(AsyncLLM):
    def __init__(self, sandbox: Sandbox, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sandbox = sandbox
        self.input_processor = CheckedInputProcessor(self.vllm_config, self.renderer)

    async def add_request(self, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        queue = await super().add_request(request_id, prompt, params, *args, **kwargs)
        METER.get().in_engine = True
        return queue

    async def _add_request(self, request: Any, prompt: Any, parent_req: Any, index: int, queue: Any) -> None:
        """For a continued answer, restore the request's state before the engine can send it an output."""
        if not (replay := _REPLAY.get()):
            await super()._add_request(request, prompt, parent_req, index, queue)
            return
        try:
            await replay.prepare(request, self.output_processor.tokenizer, self.model_config)
        except APIError as error:
            METER.get().error = error  # vLLM's `generate` wraps what it does not know.
            raise
        self.output_processor.add_request(request, prompt, parent_req, index, queue)
        replay.restore(self.output_processor.request_states[request.request_id])
        await self.engine_core.add_request_async(request)

    async def _outputs(self, meter: Meter, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> AsyncGenerator[Any]:
        """Yield any outputs that an earlier replica has made, and then the engine's, which go into the journal."""
        replay = Replay(meter.journal) if meter.journal and meter.journal.origin else None
        if not can_continue(self.vllm_config, prompt, params):
            meter.journal = None
            if replay:
                raise cannot_continue("it has another scheduler")
        _REPLAY.set(replay)
        async with aclosing(super().generate(prompt, params, *args, **kwargs)) as outputs:
            async for output in outputs:
                if any(choice.finish_reason == "abort" for choice in output.outputs):
                    meter.aborted = True
                    raise APIError(503, "The engine has dropped the request.")
                if replay:
                    async for earlier in replay.outputs_before(output):
                        yield earlier
                    replay = None
                if meter.journal and output.finished:
                    meter.finished = True
                elif meter.journal:
                    record(meter.journal, output)
                yield output

    async def generate(self, prompt: Any, sampling_params: Any, request_id: str, **kwargs: Any) -> AsyncGenerator[Any]:
        meter, counted = METER.get(), False
        spans = spans_of(self.vllm_config, prompt, sampling_params, kwargs.get("lora_request"))
        meter.spans = Spans() if meter.prompt else spans  # A batch of prompts shares nothing.
        meter.prompt += extract_prompt_len(self.model_config, prompt)
        meter.engine_ids.append(request_id)
        meter.on_prompt()
        if meter.dry_run:
            await asyncio.Future()  # The router hangs up once it has the count.
        watching = asyncio.create_task(report_progress(self.output_processor, request_id, meter))
        try:
            if grammar := sampling_params.structured_outputs:
                sampling_params = sampling_params.clone()
                sampling_params.structured_outputs = await self._sandbox.check_grammar(grammar)
            async with aclosing(self._outputs(meter, prompt, sampling_params, request_id, **kwargs)) as outputs:
                async for output in outputs:
                    if not counted:
                        meter.cached += output.num_cached_tokens or 0
                        meter.started = counted = True
                    # vLLM's app asks for deltas, or else for one final output.
                    meter.generated += sum(len(choice.token_ids) for choice in output.outputs)
                    if grammar and any(choice.finish_reason == "error" for choice in output.outputs):
                        raise APIError(400, _GRAMMAR_FAILED)
                    yield output
        except APIError as error:
            meter.error = error
            raise ValueError(error.message) from None  # vLLM's app knows this type as a client's mistake.
        except Exception as error:
            # In a stream, vLLM would report this under status 200.
            info = create_error_response(error).error
            meter.error = meter.error or APIError(info.code, info.message or repr(error.__cause__), info.param)
            raise
        finally:
            watching.cancel()
