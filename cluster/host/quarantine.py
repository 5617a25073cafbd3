"""A host's record of its cards: where each sits, and which may not be used. It outlives reboots and releases."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime

from pydantic import BaseModel, Field, ValidationError

from rigserve.cluster.host.xids import FATAL, Xid, pci_address
from rigserve.common.errors import UserError
from rigserve.common.files import locked, save_durably, state_folder


class QuarantineFile(BaseModel):
    version: int = Field(1, ge=1, le=1)
    known: dict[str, str] = {}
    """PCI addresses by UUID, since a card that has gone cannot be asked."""
    quarantined: dict[str, str] = {}
    """Reasons by PCI address, or by UUID for a card that was never seen here."""
    seen: list[str] = []
    """Fatal lines that the log still holds, so that one that was cleared does not count again."""

    def place_of(self, uuid: str) -> str:
        return self.known.get(uuid, uuid)

    def observe(self, present: Mapping[str, str], missing: Iterable[str], xids: Sequence[Xid] | None) -> None:
        today = datetime.now().strftime("%Y-%m-%d %H:%M")
        self.known = {uuid: pci for uuid, pci in self.known.items() if pci not in present.values()} | dict(present)
        if xids is not None:
            fatal = [xid for xid in xids if xid.fatal]
            for xid in (xid for xid in fatal if xid.line not in self.seen):
                self.quarantined.setdefault(xid.pci, f"Xid {xid.code}, {FATAL[xid.code]}, seen {today}")
            self.seen = list(dict.fromkeys(xid.line for xid in fatal))
        for uuid in missing:
            self.quarantined.setdefault(self.place_of(uuid), f"the driver lost it, seen {today}")

    def clear(self, place: str) -> bool:
        """Takes an address as the kernel, `lspci` or `nvidia-smi` writes it, or a UUID."""
        if found := re.fullmatch(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?", place.strip(), re.I):
            place = pci_address(int(found[1] or "0", 16), found[2])
        return self.quarantined.pop(self.place_of(place), None) is not None


@contextmanager
def host_cards() -> Iterator[QuarantineFile]:
    """Locked against this host's other processes, and saved if the block has changed it."""
    path = state_folder() / "cards.json"
    try:
        with locked(path):
            cards = QuarantineFile.model_validate_json(path.read_bytes()) if path.exists() else QuarantineFile()
            before = cards.model_copy(deep=True)
            yield cards
            if cards != before:
                save_durably(path, cards.model_dump_json(indent=2))
    except ValidationError:
        raise UserError(f"{path} is damaged or from a later release; deleting it ends every quarantine") from None
