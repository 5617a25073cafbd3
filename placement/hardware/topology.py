"""Describes how the cards of one host are wired."""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations
from typing import Any, Self

from pydantic import model_serializer, model_validator

from rigserve.placement.hardware.topology_text import format_matrix, parse_matrix
from rigserve.placement.plan import Frozen

PCIE_LINKS = ("PIX", "PXB", "PHB", "NODE", "SYS")


@cache
def distance(link: str) -> int:
    """Return a number that orders links, closest first. NVLink is below zero, and closer the more lanes it has."""
    if link == "X":
        return -100
    return -int(link[2:]) if link.startswith("NV") else PCIE_LINKS.index(link)


def is_nvlink(link: str) -> bool:
    return link.startswith("NV")


def has_peer_access(p2p: bool | None, link: str) -> bool:
    """Return whether cards copy to each other directly over this link, given their host's `p2p`."""
    return is_nvlink(link) if p2p is None else p2p


class Topology(Frozen):
    """The links between a host's cards. It validates from, and serialises to, the text of `nvidia-smi topo -m`."""

    links: tuple[tuple[str, ...], ...]
    numa: tuple[int | None, ...]

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if isinstance(value, dict):
            links = value["links"]
            value = format_matrix(links, value.get("numa") or [None] * len(links))
        if isinstance(value, str):
            links, numa = parse_matrix(value)
            return {"links": links, "numa": numa}
        return value

    @model_serializer
    def text(self) -> str:
        return format_matrix(self.links, self.numa)

    @classmethod
    def uniform(cls, gpus: int, link: str = "PIX") -> Self:
        return cls.model_validate({"links": [["X" if a == b else link for b in range(gpus)] for a in range(gpus)]})

    @classmethod
    def behind_switches(cls, gpus: int, per_switch: int) -> Self:
        """Return one socket's cards, of which each run of `per_switch` shares a PCIe switch."""

        def link(a: int, b: int) -> str:
            return "X" if a == b else "PIX" if a // per_switch == b // per_switch else "NODE"

        return cls.model_validate({"links": [[link(a, b) for b in range(gpus)] for a in range(gpus)]})

    @property
    def gpu_count(self) -> int:
        return len(self.links)

    def link(self, a: int, b: int) -> str:
        return self.links[a][b]

    def worst(self, gpus: Iterable[int]) -> str:
        """Return the furthest link between any two of these cards, or `X` for one card."""
        return max((self.links[a][b] for a, b in combinations(gpus, 2)), key=distance, default="X")

    def levels(self) -> list[str]:
        """Return the kinds of link that occur between cards, closest first."""
        return sorted({link for row in self.links for link in row} - {"X"}, key=distance)

    def islands(self, link: str, gpus: Sequence[int] | None = None) -> list[tuple[int, ...]]:
        """Return the sets of cards that are connected through `link` or closer ones."""
        left = list(range(self.gpu_count) if gpus is None else gpus)
        found = []
        while left:
            island = [left.pop(0)]
            for card in island:
                near = [other for other in left if distance(self.links[card][other]) <= distance(link)]
                left = [other for other in left if other not in near]
                island.extend(near)
            found.append(tuple(sorted(island)))
        return found

    def summary(self) -> str:
        """Return a Ray label value that gives each link and the most cards it connects: `PIX4-SYS8` or `NV18x8`."""
        parts = [f"{link}{'x' if is_nvlink(link) else ''}{max(map(len, self.islands(link)))}" for link in self.levels()]
        return "-".join(parts[:7]) or "single"
