"""How far each starting replica has got, kept in Ray's key-value store so that any process can read it.

A replica writes under `<key>/replica` and `<key>/failure`, and the plugin writes each rank's phase under `<key>/<rank>`
and the error that stopped vLLM under `<key>/cause`.
"""

import json
from collections import defaultdict
from typing import NamedTuple

from ray.experimental import internal_kv

from rigserve.common.errors import UserError
from rigserve.placement.launch.settings import RANK_PHASES

_ROOT = "rigserve/progress/"


class Failure(NamedTuple):
    message: str
    users: bool
    """Whether the user can mend it."""


class Progress(NamedTuple):
    replica: str
    ranks: dict[int, str]
    failure: Failure | None

    @property
    def phase(self) -> str:
        """Once there are ranks, that of the slowest."""
        return min(self.ranks.values(), key=RANK_PHASES.index, default=self.replica)


class Reporter:
    def __init__(self, replica: str) -> None:
        self.replica, self.key = replica, f"{_ROOT}{replica}"

    def phase(self, text: str) -> None:
        internal_kv._internal_kv_put(f"{self.key}/replica", text)

    def fail(self, error: BaseException) -> Failure:
        """Replaces earlier replicas' failures, so that a replica that keeps failing does not fill the store."""
        forget_failures()
        cause = internal_kv._internal_kv_get(f"{self.key}/cause")
        failure = Failure(
            f"vLLM did not start: {cause.decode()}" if cause else str(error), isinstance(error, UserError)
        )
        internal_kv._internal_kv_put(f"{self.key}/failure", json.dumps(failure))
        return failure

    def stopped(self) -> None:
        """A failure outlives its replica. A phase must not, or it would seem to wait for ever."""
        if not internal_kv._internal_kv_exists(f"{self.key}/failure"):
            self.clear()

    def clear(self) -> None:
        internal_kv._internal_kv_del(f"{self.key}/", del_by_prefix=True)


def forget_failures() -> None:
    for replica, progress in read_progress().items():
        if progress.failure:
            Reporter(replica).clear()


def read_progress() -> dict[str, Progress]:
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    for key in internal_kv._internal_kv_list(_ROOT):
        replica, _, field = key.decode().removeprefix(_ROOT).rpartition("/")
        if (value := internal_kv._internal_kv_get(key)) is not None:
            entries[replica][field] = value.decode()
    return {
        replica: Progress(
            fields.get("replica", ""),
            {int(rank): phase for rank, phase in fields.items() if rank.isdigit()},
            Failure(*json.loads(fields["failure"])) if "failure" in fields else None,
        )
        for replica, fields in entries.items()
    }
