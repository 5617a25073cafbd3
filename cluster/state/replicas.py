"""Each replica's own record, in Ray's key-value store. One that outlives its cards is a crash."""

import time
from typing import Any

from pydantic import BaseModel, Field
from ray.experimental import internal_kv
from ray.util import placement_group_table

MAX_CRASHES = 3
STABLE_S = 600
"""A replica that has served this long ends a run of crashes."""
_ROOT = "rigserve/replicas/"


class ReplicaRecord(BaseModel):
    name: str
    model: str
    config: str
    """A hash of its settings. Changed ones get a fresh start."""
    group: str
    """Its placement group."""
    stages: list[dict[str, Any]]
    context: int
    dcp: int = 1
    rdma: bool = False
    notes: list[str] = []
    start_s: dict[str, float] = {}
    """Once it has started, the seconds that each phase took."""
    claimed_s: float = Field(default_factory=time.time)
    serving: bool = False
    requests: int = 0
    kv_use: float = 0
    failure: str | None = None

    def save(self) -> None:
        internal_kv._internal_kv_put(_ROOT + self.name, self.model_dump_json())

    def forget(self) -> None:
        internal_kv._internal_kv_del(_ROOT + self.name)

    @property
    def cause(self) -> str:
        when = "while serving" if self.serving else "while loading"
        return f"{self.name}, {when}: {self.failure or 'its process or its host was lost'}"


def read_records() -> tuple[list[ReplicaRecord], list[ReplicaRecord]]:
    """The replicas that hold cards, and those that crashed, each oldest first."""
    values = filter(None, map(internal_kv._internal_kv_get, internal_kv._internal_kv_list(_ROOT)))
    records = sorted(map(ReplicaRecord.model_validate_json, values), key=lambda record: record.claimed_s)
    held = {group for group, entry in placement_group_table().items() if entry["state"] == "CREATED"}
    return [each for each in records if each.group in held], [each for each in records if each.group not in held]


def crashes_of(config: str) -> list[ReplicaRecord]:
    """Serve starts a replacement while a failed replica still holds its cards, so that one counts already."""
    holding, crashed = read_records()
    return [record for record in (*crashed, *(each for each in holding if each.failure)) if record.config == config]
