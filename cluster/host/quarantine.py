"""Record each card's PCI address, and which cards may not be used. The file outlives reboots and releases."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime

from pydantic import BaseModel, Field, ValidationError

from rigserve.cluster.host.xid_catalogue import FATAL
from rigserve.cluster.host.xids import Xid, awaiting_recovery, pci_address, read_xids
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
    cleared: list[str] = []
    """These lines of the kernel's log ask for a reset or a reboot, and the owner has since cleared their card."""

    def place_of(self, uuid: str) -> str:
        """Return the card's key in `quarantined`: its last known PCI address, or else its UUID."""
        return self.known.get(uuid, uuid)

    def observe_xids(self, xids: Sequence[Xid]) -> None:
        """Quarantine each card that has a new fatal Xid."""
        fatal, seen = [xid for xid in xids if xid.fatal], set(self.seen)
        for xid in (xid for xid in fatal if xid.line not in seen):
            self._add(xid.pci, f"Xid {xid.code}, {FATAL[xid.code]}")
        self.seen = list(dict.fromkeys(xid.line for xid in fatal))
        self.cleared = sorted({xid.line for xid in xids}.intersection(self.cleared))

    def observe_cards(self, present: Mapping[str, str], missing: Iterable[str]) -> None:
        """Note the `present` cards' addresses, and quarantine the cards that are `missing`."""
        self.known = {uuid: pci for uuid, pci in self.known.items() if pci not in present.values()} | dict(present)
        for uuid in missing:
            self._add(self.place_of(uuid), "the driver lost it")

    def _add(self, place: str, reason: str) -> None:
        self.quarantined.setdefault(place, f"{reason}, seen {datetime.now():%Y-%m-%d %H:%M}")

    def pending(self, xids: Sequence[Xid] | None) -> list[Xid]:
        """Return the Xids that still wait for a reset or a reboot, and whose card has not been cleared."""
        cleared = set(self.cleared)
        return [xid for xid in awaiting_recovery(xids or ()) if xid.line not in cleared]

    def clear(self, place: str) -> bool:
        """End a card's quarantine and its wait for a reset, and return whether it had either.

        `place` is a UUID, or a PCI address as the kernel, `lspci` or `nvidia-smi` writes it.
        """
        if found := re.fullmatch(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?", place.strip(), re.I):
            place = pci_address(int(found[1] or "0", 16), found[2])
        place = self.place_of(place)
        waiting = [xid.line for xid in self.pending(read_xids()) if xid.pci == place]
        self.cleared += waiting
        return self.quarantined.pop(place, None) is not None or bool(waiting)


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


def record_xids() -> list[Xid] | None:
    """Read the kernel's log, record its fatal Xids, and return all its Xids, or None if it cannot be read.

    Call this before NVML, which may fail or hang after a fatal Xid. The reboot that follows wipes the log.
    """
    if xids := read_xids():
        with open_quarantine() as record:
            record.observe_xids(xids)
    return xids
