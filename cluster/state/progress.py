"""Keep the progress of each starting replica in Ray's key-value store, so that any process can read it.

A replica writes under `<key>/replica` and `<key>/failure`. The plugin writes each rank's phase under `<key>/<rank>`,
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
    is_user_error: bool
    """It is true for a `UserError`, which the user can correct."""


class Progress(NamedTuple):
    replica: str
    """This is the phase that the replica itself has reported."""
    ranks: dict[int, str]
    failure: Failure | None

    @property
    def phase(self) -> str:
        """Return the phase of the slowest rank, or the replica's own phase until a rank has reported."""
        return min(self.ranks.values(), key=RANK_PHASES.index, default=self.replica)


class Reporter:
    """A Reporter writes the progress of one replica."""

    def __init__(self, replica: str) -> None:
        self.replica, self.key = replica, f"{_ROOT}{replica}"

    def phase(self, text: str) -> None:
        internal_kv._internal_kv_put(f"{self.key}/replica", text)

    def fail(self, error: BaseException) -> Failure:
        """Record the failure and delete earlier replicas' failures, so that repeated ones do not fill the store."""
        forget_failures()
        cause = internal_kv._internal_kv_get(f"{self.key}/cause")
        failure = Failure(
            f"vLLM did not start: {cause.decode()}" if cause else str(error), isinstance(error, UserError)
        )
        internal_kv._internal_kv_put(f"{self.key}/failure", json.dumps(failure))
        return failure

    def stopped(self) -> None:
        """Delete the replica's entries unless it failed.

        A phase left behind would look like a start that never ends.
        """
        if not internal_kv._internal_kv_exists(f"{self.key}/failure"):
            self.clear()

    def clear(self) -> None:
        internal_kv._internal_kv_del(f"{self.key}/", del_by_prefix=True)


def forget_failures() -> None:
    for replica, progress in read_progress().items():
        if progress.failure:
            Reporter(replica).clear()


def read_progress() -> dict[str, Progress]:
    """Return the progress of every starting or failed replica, by its name."""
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
