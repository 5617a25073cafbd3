"""Keep a record of each keeper's cards in Ray's key-value store, for the replica that takes them over."""

from pydantic import BaseModel
from ray.experimental import internal_kv
from ray.util import placement_group_table

from rigserve.placement.plan import Assignment

_ROOT = "rigserve/kept/"


class KeptRecord(BaseModel):
    keeper: str
    """This is the name of the keeper's actor."""
    deployment: str
    weights: str
    """This is a hash of the settings that decide the weights."""
    group: str
    """This is the id of the placement group that holds the cards."""
    assignment: Assignment
    node_ids: dict[str, str]

    def save(self) -> None:
        internal_kv._internal_kv_put(_ROOT + self.keeper, self.model_dump_json())


def has_record(keeper: str) -> bool:
    return bool(internal_kv._internal_kv_exists(_ROOT + keeper))


def forget(keeper: str) -> None:
    internal_kv._internal_kv_del(_ROOT + keeper)


def read_kept() -> list[KeptRecord]:
    """Return the records of the keepers that are alive, and delete the others."""
    values = filter(None, map(internal_kv._internal_kv_get, internal_kv._internal_kv_list(_ROOT)))
    records, groups = [*map(KeptRecord.model_validate_json, values)], placement_group_table()
    gone = [record for record in records if groups.get(record.group, {}).get("state", "REMOVED") == "REMOVED"]
    for record in gone:
        forget(record.keeper)
    return [record for record in records if record not in gone]
