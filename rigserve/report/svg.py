"""Draws a rig's hosts, sockets, switches and cards, with the pipeline's route through them."""

import re
from dataclasses import dataclass, field
from html import escape
from itertools import pairwise

from rigserve.placement.cost.memory import GIB
from rigserve.placement.cost.proposal import Proposal
from rigserve.placement.hardware.rig import Host, Rig
from rigserve.placement.hardware.topology import is_nvlink
from rigserve.report.table import headline, layer_ranges

CARD_W, CARD_H = 96, 92
PAD, TITLE, MARGIN = 10, 22, 20
LANE = 62
"""The height of the strip under a host's cards, where its stages and the route are drawn."""
HOST_GAP = 44
INK, FAINT, LINE = "#1f2933", "#616e7c", "#b8c2cc"
STAGE_COLOURS = ("#2563eb", "#0f766e", "#b45309", "#7c3aed", "#be123c", "#4d7c0f", "#0e7490", "#a21caf")
MEMORY_COLOURS = {"weights": "#52606d", "buffers": "#f0b429", "KV pool": "#3ebd93"}


@dataclass
class _Box:
    """A box that is drawn for a host, a socket or a switch. A child that is an int is the index of a card."""

    label: str
    fill: str
    children: list["_Box | int"] = field(default_factory=list)

    @property
    def width(self) -> int:
        return PAD + sum(PAD + (CARD_W if isinstance(child, int) else child.width) for child in self.children)

    @property
    def depth(self) -> int:
        return 1 + max(0 if isinstance(child, int) else child.depth for child in self.children)


def _text(
    x: float, y: float, text: str, size: int = 12, fill: str = INK, anchor: str = "start", weight: int = 400
) -> str:
    # XML cannot hold control characters or lone surrogates, even escaped.
    clean = escape(re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "?", text))
    return (
        f'<text x="{x:g}" y="{y:g}" font-size="{size}" fill="{fill}" text-anchor="{anchor}" '
        f'font-weight="{weight}">{clean}</text>'
    )


def _rect(x: float, y: float, w: float, h: float, fill: str, stroke: str = "none", radius: int = 6) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{w:g}" height="{h:g}" rx="{radius}" fill="{fill}" stroke="{stroke}"/>'


def _path(steps: str, stroke: str, extra: str = "") -> str:
    return f'<path d="{steps}" fill="none" stroke="{stroke}" stroke-width="2" stroke-linejoin="round" {extra}/>'


def _clipped(text: str, pixels: float, size: int = 12) -> str:
    most = int(pixels / (0.56 * size))
    return text if len(text) <= most else text[: most - 1] + "…"


def _tree(host: Host, stage_of: dict[int, int]) -> _Box:
    """Nest a host's cards in boxes. They follow the route where the wiring allows, so that its arrows are short."""
    topology = host.topology

    def along_route(sets: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        return sorted(sets, key=lambda gpus: min((stage_of.get(gpu, 1 << 20), gpu) for gpu in gpus))

    def inside(gpus: tuple[int, ...], links: list[str]) -> list[_Box | int]:
        if not links:
            return [gpu for (gpu,) in along_route([(gpu,) for gpu in gpus])]
        *closer, link = links
        children: list[_Box | int] = []
        for island in along_route(topology.islands(link, gpus)):
            below = inside(island, closer)
            label = "host bridge (PHB)" if link == "PHB" else f"switch ({link})"
            if is_nvlink(link):
                label = f"NVLink ({link})" if topology.worst(island) == link else "NVLink mesh"
            children += [_Box(label, "#ffffff", below)] if len(below) > 1 else below
        return children

    levels = [link for link in topology.levels() if link not in ("NODE", "SYS")]
    numa = topology.numa
    sockets = topology.islands("NODE")
    names = [f"socket {index}" for index in range(len(sockets))]
    if any(map(is_nvlink, levels)):
        # NVLink hides the PCIe path, so cards that it joins may be on different sockets.
        names = ["socket(s)"] * len(sockets)
    if None not in numa:
        nodes = sorted({node for node in numa if node is not None})
        sockets = [tuple(gpu for gpu, own in enumerate(numa) if own == node) for node in nodes]
        names = [f"socket (NUMA {node})" for node in nodes]
    boxes: list[_Box | int] = [
        _Box(names[sockets.index(gpus)], "#e9eef3", inside(gpus, levels)) for gpus in along_route(sockets)
    ]
    facts = [host.pcie or host.cards[0].pcie, "P2P" if host.p2p else "no P2P"]
    facts += [f"{host.power_cap_w:g} W"] if host.power_cap_w else []
    return _Box(f"{host.name} · {' · '.join(facts)}", "#f7f9fb", boxes)


class _Drawing:
    def __init__(self, proposal: Proposal) -> None:
        self.proposal = proposal
        self.parts: list[str] = []
        self.markers: dict[int, tuple[float, float, float]] = {}
        """For each stage, the x and y of its marker's middle, and the y of its host's top."""

    def card(self, host: Host, gpu: int, stage: int | None, x: float, y: float) -> None:
        colour = FAINT if stage is None else STAGE_COLOURS[stage % len(STAGE_COLOURS)]
        middle = x + CARD_W / 2
        self.parts += [
            _rect(x, y, CARD_W, CARD_H, "#ffffff", LINE if stage is None else colour),
            _text(middle, y + 19, f"GPU {gpu}", 13, colour, "middle", 700),
            _text(middle, y + 35, _clipped(host.gpu_types[gpu], CARD_W - 6, 11), 11, FAINT, "middle"),
        ]
        if stage is None:
            self.parts.append(_text(middle, y + 62, "idle", 12, FAINT, "middle"))
            return
        layers = layer_ranges(self.proposal.plan)[stage]
        self.parts.append(_text(middle, y + 52, f"layers {layers}", 11, INK, "middle"))
        if self.proposal.memory:
            memory = self.proposal.memory[stage]
            sizes = (memory.weights, memory.buffers, (self.proposal.kv_pool_tokens or 0) * memory.token_bytes)
            left, full = x + 8, CARD_W - 16
            self.parts.append(_rect(left, y + 60, full, 9, "#e4e7eb", radius=0))
            for size, fill in zip(sizes, MEMORY_COLOURS.values(), strict=True):
                self.parts.append(_rect(left, y + 60, full * size / memory.card, 9, fill, radius=0))
                left += full * size / memory.card
            used = f"{sum(sizes) / GIB:.0f} of {memory.card / GIB:.0f} GiB"
            self.parts.append(_text(middle, y + 83, used, 10, FAINT, "middle"))

    def host(self, host: Host, top: float) -> tuple[float, float]:
        """Draw a host with its cards, and return its width and height."""
        placements = self.proposal.plan.assignment.placements
        stage_of = {
            gpu: stage
            for stage, placement in enumerate(placements)
            if placement.host == host.name
            for gpu in placement.gpus
        }
        tree = _tree(host, stage_of)
        cards_y = top + tree.depth * TITLE + 4
        middles: dict[int, float] = {}

        def box(node: _Box, x: float, level: int) -> None:
            y, below = top + level * TITLE, (tree.depth - level) * PAD / 2 + (LANE if stage_of and not level else 0)
            wide = width if level == 0 else node.width
            self.parts.append(_rect(x, y, wide, cards_y + CARD_H + below - y, node.fill, LINE))
            size, fill, weight = (11, FAINT, 400) if level else (13, INK, 700)
            self.parts.append(_text(x + PAD, y + 16, _clipped(node.label, wide - PAD, size), size, fill, weight=weight))
            for child in node.children:
                x += PAD
                if isinstance(child, int):
                    self.card(host, child, stage_of.get(child), x, cards_y)
                    middles[child] = x + CARD_W / 2
                else:
                    box(child, x, level + 1)
                x += CARD_W if isinstance(child, int) else child.width

        width = max(tree.width, 2 * PAD + 8.2 * len(tree.label))
        box(tree, MARGIN, 0)
        foot = cards_y + CARD_H + tree.depth * PAD / 2
        for stage in sorted(set(stage_of.values())):
            xs = [middles[gpu] for gpu in placements[stage].gpus]
            middle, colour = sum(xs) / len(xs), STAGE_COLOURS[stage % len(STAGE_COLOURS)]
            self.parts += [
                _path(f"M{x:g},{cards_y + CARD_H:g} V{foot:g} L{middle:g},{foot + 18:g}", colour) for x in xs
            ]
            self.markers[stage] = (middle, foot + 28, top)
        return width, foot + (LANE if stage_of else 0) - top

    def route(self, network: str) -> None:
        """Draw the stages' markers and the arrows between them. `network` labels each hop between hosts."""
        plan = self.proposal.plan
        arrow, half = 'marker-end="url(#arrow)"', 32
        for a, b in pairwise(range(len(self.markers))):
            (x1, y1, top1), (x2, y2, top2) = self.markers[a], self.markers[b]
            between = any(y == y1 and min(x1, x2) < x < max(x1, x2) for x, y, _ in self.markers.values())
            side = half if x2 > x1 else -half
            if top1 != top2:
                # Down into the gap below this host, along the left margin, and up to the next stage from below.
                gap, lane = y1 + LANE - 28 + HOST_GAP / 2, y2 + 27
                steps = f"M{x1 + 12:g},{y1 + 11:g} V{gap:g} H{MARGIN / 2:g} V{lane:g} H{x2 - 12:g} V{y2 + 13:g}"
                self.parts.append(_path(steps, INK, f'stroke-dasharray="6 4" {arrow}'))
                self.parts.append(_text(x1 + 22, gap + 2, network, 12, INK))
            elif between:
                self.parts.append(_path(f"M{x1 + 12:g},{y1 + 11:g} V{y1 + 22:g} H{x2:g} V{y2 + 13:g}", INK, arrow))
            else:
                self.parts.append(_path(f"M{x1 + side:g},{y1:g} H{x2 - side * 1.06:g}", INK, arrow))
        for stage, (x, y, _) in self.markers.items():
            self.parts.append(
                _rect(x - half, y - 11, 2 * half, 22, STAGE_COLOURS[stage % len(STAGE_COLOURS)], radius=11)
            )
            self.parts.append(_text(x, y + 4, f"stage {stage}", 12, "#ffffff", "middle", 700))
        if plan.layout.mtp:
            x, y, _ = self.markers[len(self.markers) - 1]
            self.parts.append(_text(x + 6, y + 25, "+ DFlash" if plan.layout.drafter else "+ MTP", 11, INK))


def draw(rig: Rig, proposal: Proposal, model: str) -> str:
    """Return the picture as the text of an SVG file."""
    plan, drawing = proposal.plan, _Drawing(proposal)
    title = f"{_clipped(model, 400)}: {headline(plan)}"
    figures = [f"KV pool {proposal.kv_pool_tokens:,} tokens"] if proposal.memory else []
    if predicted := proposal.predicted:
        figures += [
            f"one stream {predicted.plain_tok_s:,.0f} tok/s",
            f"prefill {predicted.prefill_tok_s:,.0f} tok/s",
        ]
    subtitle = f"Predicted: {', '.join(figures)}" if figures else "CPU engine"
    subtitle += "; an estimate, which cannot run" * bool(proposal.cannot_run)
    drawing.parts += [_text(MARGIN, 30, title, 17, weight=700), _text(MARGIN, 50, subtitle, 13, FAINT)]
    for index, (name, fill) in enumerate(MEMORY_COLOURS.items() if proposal.memory else ()):
        x = MARGIN + 90 * index
        drawing.parts += [_rect(x, 60, 12, 12, fill, radius=2), _text(x + 18, 70, name, 12, FAINT)]
    width, y = max(10.5 * len(title), 7.5 * len(subtitle)), 86.0
    for name in dict.fromkeys((*plan.assignment.hosts, *(host.name for host in rig.hosts))):
        wide, high = drawing.host(rig.host(name), y)
        width, y = max(width, wide), y + high + HOST_GAP
    drawing.route(f"{rig.network.gbit_s:g} Gbit/s {'RDMA' if rig.network.rdma else 'TCP'}")
    width, height = round(width + 2 * MARGIN), round(y - HOST_GAP / 3)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, DejaVu Sans, sans-serif">',
            '<defs><marker id="arrow" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="4.5" markerHeight="4.5" '
            f'orient="auto"><path d="M0,0 L8,4 L0,8 z" fill="{INK}"/></marker></defs>',
            _rect(0, 0, width, height, "#ffffff", radius=0),
            *drawing.parts,
            "</svg>\n",
        ]
    )
