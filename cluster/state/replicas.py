"""Keep a record of each replica in Ray's key-value store. A record whose cards have been freed marks a crash."""

import time
from typing import Any

from pydantic import BaseModel, Field
from ray.experimental import internal_kv
from ray.util import placement_group_table

from rigserve.cluster.state.progress import Reporter

_ROOT = "rigserve/replicas/"


class ReplicaRecord(BaseModel):
    name: str
    model: str
    config: str
    """This is a hash of the replica's settings. Crashes are counted separately for each hash."""
    group: str
    """This is the id of the replica's placement group."""
    stages: list[dict[str, Any]]
    context: int
    dcp: int = 1
    rdma: bool = False
    notes: list[str] = []
    start_s: dict[str, float] = {}
    """Once the replica has started, this holds the seconds that each phase took."""
    kept_stages: list[int] = []
    """These stages took the weights that an earlier replica had left on their cards."""
    claimed_s: float = Field(default_factory=time.time)
    serving: bool = False
    requests: int = 0
    kv_use: float = 0
    failure: str | None = None
    after: list[str] = []
    """These replicas had crashed when this one got its cards. It orders crashes without comparing hosts' clocks."""

    def save(self) -> None:
        internal_kv._internal_kv_put(_ROOT + self.name, self.model_dump_json())

    def forget(self) -> None:
        internal_kv._internal_kv_del(_ROOT + self.name)
        Reporter(self.name).clear()  # A replica that was killed while loading has left its phase behind.

    @property
    def cause(self) -> str:
        when = "while serving" if self.serving else "while loading"
        return f"{self.name}, {when}: {self.failure or 'its process or its host was lost'}"


def read_records() -> tuple[list[ReplicaRecord], list[ReplicaRecord]]:
    """Return the replicas that hold cards and the replicas that crashed. Each list has the oldest first."""
    values = filter(None, map(internal_kv._internal_kv_get, internal_kv._internal_kv_list(_ROOT)))
    records = sorted(map(ReplicaRecord.model_validate_json, values), key=lambda record: record.claimed_s)
    held = {group for group, entry in placement_group_table().items() if entry["state"] == "CREATED"}
    return [each for each in records if each.group in held], [each for each in records if each.group not in held]


def crashes_of(config: str) -> list[ReplicaRecord]:
    """Return the crashed replicas of one config.

    A failed replica counts while it still holds its cards, because Serve already starts its replacement then.
    """
    holding, crashed = read_records()
    return [record for record in (*crashed, *(each for each in holding if each.failure)) if record.config == config]


def in_a_row(crashes: list[ReplicaRecord]) -> int:
    """Return the length of the longest chain of crashes in which each replica began after the last had crashed.

    Replicas that were lost together therefore count once.
    """
    length = 0
    while crashes:
        names = {crash.name for crash in crashes}
        crashes, length = [crash for crash in crashes if names.intersection(crash.after)], length + 1
    return length
