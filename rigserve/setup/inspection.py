"""Look at a host with a shell script and `nvidia-smi`, since nothing of ours is installed there yet."""

import csv
import re
import subprocess
from contextlib import suppress
from importlib.resources import files
from ipaddress import IPv4Address
from typing import Any, NamedTuple

from rigserve.cluster.host.probe import catalogue_name, other_name
from rigserve.common.errors import UserError
from rigserve.common.ssh import KeyRefused, Login, Unreachable
from rigserve.placement.hardware.cards import CATALOGUE, to_label
from rigserve.placement.hardware.rig import Host, Rig

LIMIT_S = 150
"""Without persistence mode, each of three calls of `nvidia-smi` wakes every card. A dead host is found sooner."""
_SCRIPT = files(__package__).joinpath("inspect.sh").read_text("utf-8")


class Disk(NamedTuple):
    device: int
    free_bytes: int
    writable: bool


class Card(NamedTuple):
    """This is one line of `nvidia-smi`. A field that the driver does not give reads `[N/A]`."""

    product: str
    device: str
    uuid: str
    total_mib: str
    reserved_mib: str
    generation: str
    width: str
    power_w: str
    capability: str
    driver: str

    @property
    def memory_mib(self) -> int:
        return round(_number(self.total_mib) - _number(self.reserved_mib))

    @property
    def sm(self) -> int:
        return round(10 * _number(self.capability))

    @property
    def spec(self) -> dict[str, Any]:
        """Return the card's entry for a rig file, as `rigserve probe` would but for an unknown card's speeds."""
        name = catalogue_name(self.product, int(self.device, 16) if re.fullmatch(r"0x\w{8}", self.device) else 0)
        if name == "cmp-170hx" and self.memory_mib < 1.1 * CATALOGUE["cmp-170hx-40gb"]["memory_mib"]:
            name = "cmp-170hx-40gb"
        own = {"name": name} if name else {"name": other_name(self.product), "sm": self.sm}
        return own | {"memory_mib": self.memory_mib}

    @property
    def pcie(self) -> str | None:
        return f"gen{self.generation}x{self.width}" if self.generation.isdigit() and self.width.isdigit() else None


def _number(text: str) -> float:
    return float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else 0


class Inspection:
    """Holds what one host said. `login` is None for this machine, and `problems` has what kept it from being asked."""

    def __init__(self, login: Login | None, model_path: str) -> None:
        self.login, self.model_path = login, model_path
        self.problems: list[str] = []
        output = self._ask(login).decode(errors="replace").replace("\r", "")
        parts = re.split(r"^== (.*)\n", output, flags=re.MULTILINE)
        self.answers = {name: text.rstrip() for name, text in zip(parts[1::2], parts[2::2], strict=True)}
        if not (self.answered or self.problems):
            self.problems.append(f"its shell did not run the inspection, and printed {output.strip()[-200:]!r}")

    def _ask(self, login: Login | None) -> bytes:
        if not login:
            command = ["sh", "-c", _SCRIPT, "sh", self.model_path]
            return subprocess.run(command, capture_output=True, timeout=LIMIT_S).stdout
        try:
            return bytes(login.run(_SCRIPT, [self.model_path], LIMIT_S).stdout)
        except Unreachable as error:
            self.problems.append(str(error))
            if isinstance(error, KeyRefused):  # The owner's own key may still show what else is missing.
                with suppress(Unreachable):
                    return bytes(login._replace(key=None).run(_SCRIPT, [self.model_path], LIMIT_S).stdout)
        return b""

    @property
    def answered(self) -> bool:
        return "end" in self.answers

    @property
    def label(self) -> str:
        return self.login.host if self.login else "this machine"

    def lines(self, name: str) -> list[str]:
        return self.answers.get(name, "").splitlines()

    def disk(self, name: str) -> Disk:
        try:
            device, blocks, block_bytes, writable = map(int, self.answers[f"{name} disk"].split())
        except ValueError:
            raise UserError(f"cannot measure the {name} disk of {self.label}; is it a Linux host?") from None
        return Disk(device, blocks * block_bytes, bool(writable))

    @property
    def address(self) -> str:
        """Return the IPv4 address that the owner gave, or else the one at which SSH reached the host."""
        if not self.login:
            return "127.0.0.1"
        for text in (self.login.host, *self.answers.get("connection", "").split()[2:3]):
            with suppress(ValueError):
                return str(IPv4Address(text))
        return self.login.host

    @property
    def cards(self) -> list[Card]:
        rows = csv.reader(self.lines("cards"), skipinitialspace=True) if "topology" in self.answers else ()
        return [Card(*row) for row in rows if len(row) == len(Card._fields)]

    @property
    def has_peer_access(self) -> bool:
        rows = [line.split()[1:] for line in self.lines("peers") if re.match(r"\s*GPU\d+\s+(?!GPU)\S", line)]
        return len(rows) > 1 and {cell for row in rows for cell in row} == {"X", "OK"}

    def host_in(self, rig: Rig) -> Host | None:
        """Find this host in a rig, where the owner may have changed its name or its address."""
        uuids = {card.uuid for card in self.cards}
        return next((host for host in rig.hosts if host.address == self.address or uuids & set(host.uuids)), None)

    @property
    def entry(self) -> dict[str, Any]:
        """Return the host's entry for a rig file."""
        cards = self.cards
        links = {card.pcie for card in cards}
        specs = [card.spec | ({"pcie": card.pcie} if card.pcie and len(links) > 1 else {}) for card in cards]
        return {
            "name": to_label(self.answers["name"].partition(".")[0]) or "host",
            "address": self.address,
            "gpu": specs[0] if all(spec == specs[0] for spec in specs) else specs,
            "topology": self.answers["topology"],
            "uuids": [card.uuid for card in cards],
            "pcie": links.pop() if len(links) == 1 else None,
            "p2p": self.has_peer_access or None,
            "power_cap_w": min((watts for card in cards if (watts := _number(card.power_w))), default=None),
            "model_path": self.model_path if self.model_path.startswith(("/", "~")) else None,
        }
