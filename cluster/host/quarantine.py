"""Record each card's PCI address, and which cards may not be used. The file outlives reboots and releases."""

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
    """This maps UUIDs to PCI addresses, because NVML cannot give the address of a card that it has lost."""
    quarantined: dict[str, str] = {}
    """This maps a card's PCI address, or its UUID if it was never seen here, to the reason for its quarantine."""
    seen: list[str] = []
    """These fatal lines are in the kernel's log and already counted, so a cleared card is not quarantined again."""

    def place_of(self, uuid: str) -> str:
        """Return the card's key in `quarantined`: its last known PCI address, or else its UUID."""
        return self.known.get(uuid, uuid)

    def observe(self, present: Mapping[str, str], missing: Iterable[str], xids: Sequence[Xid] | None) -> None:
        """Note the `present` cards' addresses, and quarantine cards that are `missing` or have a new fatal Xid."""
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
        """End a card's quarantine, and return whether it had one.

        `place` is a UUID, or a PCI address as the kernel, `lspci` or `nvidia-smi` writes it.
        """
        if found := re.fullmatch(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?", place.strip(), re.I):
            place = pci_address(int(found[1] or "0", 16), found[2])
        return self.quarantined.pop(self.place_of(place), None) is not None


@contextmanager
def open_quarantine() -> Iterator[QuarantineFile]:
    """Yield the quarantine file, locked against this host's other processes, and save it if the block changed it."""
    path = state_folder() / "cards.json"
    try:
        with locked(path):
            record = QuarantineFile.model_validate_json(path.read_bytes()) if path.exists() else QuarantineFile()
            before = record.model_copy(deep=True)
            yield record
            if record != before:
                save_durably(path, record.model_dump_json(indent=2))
    except ValidationError:
        raise UserError(f"{path} is damaged or from a later release; deleting it ends every quarantine") from None
