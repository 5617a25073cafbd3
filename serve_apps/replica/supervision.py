"""Keeps a replica's record up to date, and stops a model that keeps crashing from being loaded again."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from typing import Any

from rigserve.cluster.runtime.claim import Claim
from rigserve.cluster.state.replicas import MAX_CRASHES, STABLE_S, ReplicaRecord, crashes_of
from rigserve.common.errors import UserError
from rigserve.serve_apps.protocol.service import Model
from rigserve.serve_apps.replica.autoscaling import ReplicaLoad

_REFUSE_AFTER_S, _POLL_S = 600, 2


def stages_of(claim: Claim) -> list[dict[str, Any]]:
    """Describe each stage for the replica's record and for its reports to the router."""
    return [
        {"host": placement.host, "gpu": stage.gpu, "gpus": placement.gpus, "layers": stage.layers}
        for stage, placement in zip(claim.plan.layout.stages, claim.plan.assignment.placements, strict=True)
    ]


class Supervision:
    """Writes one replica's `ReplicaRecord`, and counts crashes among the replicas that have the same settings.

    A record counts as a crash if it holds a failure, or if it is still there once its cards are free.
    """

    def __init__(self, name: str, settings: Model) -> None:
        self._name, self._model = name, settings.served_name
        self._config_hash = hashlib.sha256(settings.model_dump_json().encode()).hexdigest()
        self._record: ReplicaRecord | None = None
        self._stable_at_s: float | None = None

    def _refusal(self) -> str | None:
        """Return why this replica may not start, or None if it may."""
        if len(crashes := crashes_of(self._config_hash)) < MAX_CRASHES:
            return None
        return (
            f"not restarting after {len(crashes)} crashes in a row ({'; '.join(each.cause for each in crashes)}). "
            "See `rigserve logs` and `rigserve doctor`, and then run `rigserve resume`"
        )

    async def wait_until_allowed(self, announce: Callable[[str], None]) -> None:
        """Wait while there are too many crashes, and raise `UserError` if nobody clears them in ten minutes.

        If this raised at once, Serve would replace the replica every few seconds, and the tracebacks would bury the
        cause.
        """
        deadline = time.monotonic() + _REFUSE_AFTER_S
        while refusal := self._refusal():
            if time.monotonic() > deadline:
                raise UserError(refusal)
            announce(refusal)
            await asyncio.sleep(_POLL_S)

    def record_claim(self, claim: Claim, rdma: bool, notes: list[str]) -> None:
        """Create the record, or raise `UserError` if there are too many crashes by now."""
        if refusal := self._refusal():  # A replica that was killed outright counts only once its cards are free.
            raise UserError(refusal)
        self._record = ReplicaRecord(
            name=self._name,
            model=self._model,
            config=self._config_hash,
            group=claim.group.id.hex(),
            stages=stages_of(claim),
            context=claim.plan.layout.context,
            dcp=claim.plan.layout.dcp,
            rdma=rdma,
            notes=notes,
        )
        self._record.save()

    def record_start(self, kernels: list[dict[str, Any]], notes: list[str], start_s: dict[str, float]) -> None:
        """Add each stage's kernels and each phase's seconds to the record."""
        assert self._record
        stages = [stage | {"kernels": own} for stage, own in zip(self._record.stages, kernels, strict=True)]
        self._update(stages=stages, notes=notes, start_s={phase: round(each, 1) for phase, each in start_s.items()})

    def record_health(self, load: ReplicaLoad) -> None:
        """Record a passed health check. After `STABLE_S` of serving, forget the earlier crashes."""
        if not self._record:
            return
        if not self._record.serving:
            self._stable_at_s = time.monotonic() + STABLE_S
        self._update(serving=True, failure=None, requests=int(load.requests), kv_use=load.kv_use)
        if self._stable_at_s and time.monotonic() > self._stable_at_s:
            self._stable_at_s = None
            for crash in crashes_of(self._config_hash):
                crash.forget()

    def record_failure(self, cause: str) -> None:
        """Record the cause of a failure. Only the first is kept, because later ones follow from it."""
        if self._record and not self._record.failure:
            self._update(failure=cause[:400])

    def record_stop(self) -> None:
        """Delete the record after a clean stop. A failed replica's record stays, and counts as a crash."""
        if self._record and not self._record.failure:
            self._record.forget()
        self._record = None

    def _update(self, **changes: Any) -> None:
        assert self._record
        self._record = self._record.model_copy(update=changes)
        self._record.save()
