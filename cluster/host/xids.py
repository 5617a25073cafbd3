"""Read Xids, the NVIDIA driver's error reports, from the kernel's log."""

import os
import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import psutil

from rigserve.cluster.host.xid_catalogue import (
    FATAL,
    FELL_OFF_THE_BUS,
    NEEDS_RESET,
    RECOVERIES,
    RECOVERY_CHANGED,
    Recovery,
)

LOG_VARIABLE = "RIGSERVE_KERNEL_LOG"

_TAIL_BYTES = 16 << 20
_DMESG_S = 10
_PCI = r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2})"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_PCI}[^)]{{0,40}}\): (\d{{1,4}})\b", re.I)
_OFF_THE_BUS = re.compile(rf"NVRM: GPU (?:at )?{_PCI}\.\d.* fallen off the bus", re.I)
_PARAGRAPH = re.compile(rf"NVRM: The NVIDIA GPU {_PCI}\.\d", re.I)
"""This begins several messages of three lines. One of them reports a card that fell off the bus, with no Xid."""
_BOOT = re.compile(r"(?:^|\] |kernel: )Linux version \d")


class Xid(NamedTuple):
    pci: str
    code: int
    line: str
    this_boot: bool = True
    """It is false if the log shows a later boot."""

    @property
    def fatal(self) -> bool:
        return self.code in FATAL

    @property
    def action(self) -> int | None:
        """Return the recovery action that this line announces, as NVML numbers it, or None if it announces none."""
        found = re.search(r" to 0x([0-9a-f]+)", self.line) if self.code == RECOVERY_CHANGED else None
        return int(found[1], 16) if found else None

    @property
    def recovery(self) -> Recovery | None:
        return "reset" if self.code in NEEDS_RESET else RECOVERIES.get(self.action or 0)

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
    lines = re.sub(r"\x1b\[[\d;]*m", "", text).splitlines()
    boot = max((row for row, line in enumerate(lines) if "Linux version" in line and _BOOT.search(line)), default=0)
    for row, line in enumerate(lines):
        if found := _XID.search(line) or _OFF_THE_BUS.search(line):
            code = int(found[3]) if found.re is _XID else FELL_OFF_THE_BUS
        elif (found := _PARAGRAPH.search(line)) and "NVRM: fallen off the bus" in "".join(lines[row : row + 3]):
            code, line = FELL_OFF_THE_BUS, f"{line[: found.end()]} has fallen off the bus"
        else:
            continue
        yield Xid(pci_address(int(found[1], 16), found[2]), code, line.strip()[:400], row >= boot)


def awaiting_recovery(xids: Sequence[Xid]) -> list[Xid]:
    """Return the Xids that ask for a reset or a reboot which, by the log, has not happened yet."""
    recovered = {xid.pci: row for row, xid in enumerate(xids) if xid.action == 0}
    return [xid for row, xid in enumerate(xids) if xid.recovery and xid.this_boot and row > recovered.get(xid.pci, -1)]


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
