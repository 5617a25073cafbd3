"""Read Xids, the NVIDIA driver's error reports, from the kernel's log."""

import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil

LOG_VARIABLE = "RIGSERVE_KERNEL_LOG"
FATAL = {
    48: "an uncorrectable memory error",
    62: "its microcontroller halted",
    64: "it could not retire bad memory",
    74: "an NVLink error",
    79: "it fell off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its firmware stopped answering",
    120: "a firmware error",
    140: "an unrecovered memory error",
    154: "the driver asks for a reset",
}
"""These Xids quarantine a card. The others, such as 13, 31 and 43, are a program's own faults and end with it."""

_TAIL_BYTES = 16 << 20
_DMESG_S = 10
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?\): (\d{1,4})\b.*", re.I)
_OFF_THE_BUS = re.compile(r"NVRM: GPU (?:at )?([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2})\.\d.* fallen off the bus", re.I)


class Xid(NamedTuple):
    pci: str
    code: int
    line: str

    @property
    def fatal(self) -> bool:
        # 154 also reports that a card needs no more recovery.
        return self.code in FATAL and not (self.code == 154 and self.line.endswith("(None)"))

    @property
    def time_s(self) -> float:
        """Return the line's wall-clock time, or the current time if it has no readable stamp."""
        with suppress(ValueError):
            if iso := re.match(r"\d{4}-\S+", self.line):
                return datetime.fromisoformat(iso[0]).timestamp()
            if uptime := re.search(r"\[ *(\d+\.\d+)\]", self.line):
                return psutil.boot_time() + float(uptime[1])
            return time.mktime(time.strptime(self.line[1:25]))
        return time.time()


def pci_address(domain: int, rest: str) -> str:
    """Format an address as 0000:01:00. `rest` is the bus and the device, such as 01:00."""
    return f"{domain:04x}:{rest.lower()}"


def parse_xids(text: str) -> Iterator[Xid]:
    for line in re.sub(r"\x1b\[[\d;]*m", "", text).splitlines():
        if found := _XID.search(line) or _OFF_THE_BUS.search(line):
            code = int(found[3]) if found.re is _XID else 79
            yield Xid(pci_address(int(found[1], 16), found[2]), code, line.strip()[:400])


def read_xids() -> list[Xid] | None:
    """Return the Xids from `dmesg` or from the file in RIGSERVE_KERNEL_LOG, or None if the log cannot be read."""
    with suppress(OSError, subprocess.SubprocessError):
        if path := os.environ.get(LOG_VARIABLE):
            with Path(path).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                data = file.read()
        else:
            data = subprocess.run(["dmesg"], capture_output=True, check=True, timeout=_DMESG_S).stdout
        return list(parse_xids(data.decode(errors="replace")))
    return None
