"""Keeps a replica's record up to date, and slows or stops the restarts of a model that keeps crashing."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from rigserve.cluster.runtime.claim import Claim
from rigserve.cluster.state.replicas import ReplicaRecord, crashes_of, in_a_row
from rigserve.common.errors import UserError
from rigserve.serve_apps.protocol.service import Model
from rigserve.serve_apps.replica.autoscaling import ReplicaLoad

MAX_FAILED_STARTS = 3
FIRST_PAUSE_S, MAX_PAUSE_S = 10, 600
STABLE_S = 600
"""Once a replica has served for this long, the earlier crashes are forgotten."""
KEPT_CRASHES = 64
_REFUSE_AFTER_S, _POLL_S = 600, 2


def stages_of(claim: Claim) -> list[dict[str, Any]]:
    """Describe each stage for the replica's record and for its reports to the router."""
    return [
        {"host": placement.host, "gpu": stage.gpu, "gpus": placement.gpus, "layers": stage.layers}
        for stage, placement in zip(claim.plan.layout.stages, claim.plan.assignment.placements, strict=True)
    ]


def _refusal(crashes: list[ReplicaRecord]) -> str | None:
    """Return why no replica may start, or None if one may.

    Starts that failed before an engine was lost do not count, or a sibling's bad cards would keep that engine down.
    """
    served = {crash.name for crash in crashes if crash.serving}
    failed = [crash for crash in crashes if not crash.serving and served <= set(crash.after)]
    if (count := in_a_row(failed)) < MAX_FAILED_STARTS:
        return None
    return (
        f"not restarting after {count} failed starts in a row ({'; '.join(each.cause for each in failed)}). "
        "See `rigserve logs` and `rigserve doctor`, and then run `rigserve resume`"
    )


class Supervision:
    """Writes one replica's `ReplicaRecord`, and counts crashes among the replicas that have the same settings.

    A record counts as a crash if it holds a failure, or if it is still there once its cards are free. A crash
    before the first passed health check is a failed start. Every method waits for Ray's head.
    """

    def __init__(self, name: str, settings: Model) -> None:
        self._name, self._model = name, settings.served_name
        self._config_hash = settings.engine_hash
        self._record: ReplicaRecord | None = None
        self._stable_at_s: float | None = None

    def _crashes(self) -> list[ReplicaRecord]:
        return crashes_of(self._config_hash)

    async def wait_until_allowed(self, announce: Callable[[str], None]) -> None:
        """Wait while too many starts have failed, and raise `UserError` if nobody clears them in ten minutes.

        If this raised at once, Serve would replace the replica every few seconds, and the tracebacks would bury the
        cause.
        """
        deadline = time.monotonic() + _REFUSE_AFTER_S
        while refusal := _refusal(self._crashes()):
            if time.monotonic() > deadline:
                raise UserError(refusal)
            announce(refusal)
            await asyncio.sleep(_POLL_S)

    def record_claim(self, claim: Claim, rdma: bool, notes: list[str]) -> None:
        """Create the record, or raise `UserError` if too many starts have failed by now."""
        crashes = self._crashes()  # A replica that was killed outright counts only once its cards are free.
        if refusal := _refusal(crashes):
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
            after=[crash.name for crash in crashes],
        )
        self._record.save()

    async def pause(self, announce: Callable[[str], None]) -> None:
        """Wait before the load, from the second crash in a row while serving, and twice as long after each further one.

        Call it after `record_claim`, when the last crash is sure to count. Forgetting the crashes ends the wait.
        """
        began_s = time.monotonic()
        while (count := in_a_row([crash for crash in self._crashes() if crash.serving])) > 1:
            pause_s = min(FIRST_PAUSE_S * 2 ** (count - 2), MAX_PAUSE_S)
            if time.monotonic() - began_s >= pause_s:
                return
            announce(f"pausing: {pause_s} s after {count} crashes in a row, or until `rigserve resume`")
            await asyncio.sleep(_POLL_S)

    def record_start(
        self, kernels: list[dict[str, Any]], notes: list[str], start_s: dict[str, float], kept_stages: list[int]
    ) -> None:
        """Add each stage's kernels, each phase's seconds and the stages that read no weights to the record."""
        assert self._record
        stages = [stage | {"kernels": own} for stage, own in zip(self._record.stages, kernels, strict=True)]
        rounded_s = {phase: round(each, 1) for phase, each in start_s.items()}
        self._update(stages=stages, notes=notes, start_s=rounded_s, kept_stages=kept_stages)

    def record_health(self, load: ReplicaLoad) -> None:
        """Record a passed health check. The first ends a run of failed starts, and `STABLE_S` of them any run."""
        if not self._record:
            return
        if first := not self._record.serving:
            self._stable_at_s = time.monotonic() + STABLE_S
        self._update(serving=True, failure=None, requests=int(load.requests), kv_use=load.kv_use)
        if first:
            for age, crash in enumerate(reversed(self._crashes())):
                if not crash.serving or age >= KEPT_CRASHES:
                    crash.forget()
        elif self._stable_at_s and time.monotonic() > self._stable_at_s:
            self._stable_at_s = None
            for crash in self._crashes():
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
