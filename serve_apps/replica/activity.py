"""Tells the router how far each prefill has come, and what speed the plan predicts."""

import asyncio
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any

from rigserve.common.errors import UserError
from rigserve.placement.cost.deployed import Deployed
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.serve_apps.replica.meter import Meter

_DEFAULT_CONTEXT, _DEFAULT_PREFILL = 2048, 8192


class ActivityReporter:
    def __init__(self, server: Any, deployed: Callable[[], Deployed]) -> None:
        """`server` is the replica's VllmServer."""
        self._server, self._deployed = server, deployed

    async def report(self, meters: Iterable[Meter], asked: bytes) -> bytes:
        """`asked` gives the `context` and the `prefill_tokens` at which to predict. Either may be null."""
        known = self._server.llm.output_processor.external_req_ids
        names = {
            meter.request_id: [name for given in meter.engine_ids for name in known.get(given, ())]
            for meter in meters
            if not meter.started
        }
        return await asyncio.to_thread(self._report, names, json.loads(asked))

    def _report(self, names: dict[str, list[str]], asked: dict[str, Any]) -> bytes:
        in_stage = self._server.stages.prefills()
        found = {request: [in_stage[name] for name in own if name in in_stage] for request, own in names.items()}
        prefills = {request: list(map(sum, zip(*each, strict=True))) for request, each in found.items() if each}
        predicted = self._pipeline and {
            "decode_tok_s": self._pipeline.decode_tok_s(1, int(asked["context"] or _DEFAULT_CONTEXT)),
            "prefill_tok_s": self._pipeline.prefill_tok_s(int(asked["prefill_tokens"] or _DEFAULT_PREFILL)),
        }
        return json.dumps({"prefills": prefills, "predicted": predicted}).encode()

    @cached_property
    def _pipeline(self) -> Pipeline | None:
        with suppress(UserError):  # A stored config may serve a model that the planner does not know.
            return self._deployed().pipeline()
        return None
