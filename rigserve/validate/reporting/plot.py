"""Draw tokens per second against a size as an SVG line plot. The size axis is logarithmic."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from rigserve.validate.folder import MARK

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 70, 610, 20, 250
_COLOURS = ("#2563eb", "#b45309", "#0f766e", "#7c3aed", "#be123c")
_TICK_GAP = 48


class Series(NamedTuple):
    label: str
    points: Sequence[tuple[int, float]]
    measured: bool = False


def _ticks(top: float) -> list[float]:
    """Return round tick values from zero to just above `top`."""
    unit = 10 ** math.floor(math.log10(top / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if top / (unit * factor) <= 6)
    return [step * index for index in range(math.floor(top / step) + 2)]


def _text(x: float, y: float, words: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def plot(series: Sequence[Series], x_label: str) -> str:
    series = [each for each in series if each.points]
    sizes = sorted({size for each in series for size, _ in each.points})
    ticks = _ticks(max(1, *(rate for each in series for _, rate in each.points)))
    low, high = math.log2(sizes[0]) - 0.2, math.log2(sizes[-1]) + 0.2

    def x(size: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log2(size) - low) / (high - low)

    def y(rate: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * rate / ticks[-1]

    parts = [_text((_LEFT + _RIGHT) / 2, _BOTTOM + 38, x_label), _text(8, _TOP + 4, "tok/s", "start")]
    for tick in ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick):.1f}H{_RIGHT}" stroke="#d9dee4"/>')
        parts += [_text(_LEFT - 8, y(tick) + 4, f"{tick:,g}", "end")] * (tick < ticks[-1])
    labelled = -math.inf
    for size in sizes:
        if x(size) - labelled >= _TICK_GAP:
            parts.append(_text(labelled := x(size), _BOTTOM + 18, f"{size:,}"))
    for index, each in enumerate(series):
        colour, key_y = _COLOURS[index % len(_COLOURS)], _BOTTOM + 62 + 18 * index
        style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{0 if each.measured else 5}"'
        points = [(x(size), y(rate)) for size, rate in sorted(each.points)]
        parts.append(f'<polyline points="{" ".join(f"{a:.1f},{b:.1f}" for a, b in points)}" {style}/>')
        parts += [f'<circle cx="{a:.1f}" cy="{b:.1f}" r="3.5" fill="{colour}"/>' for a, b in points]
        parts += [f'<path d="M{_LEFT} {key_y - 4}h25" {style}/>', _text(_LEFT + 34, key_y, each.label, "start")]
    area = f'width="{_WIDTH}" height="{_BOTTOM + 58 + 18 * len(series)}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {area} font-family="sans-serif" font-size="12" fill="#1f2933">'
    return "\n".join([opening, MARK, f'<rect {area} fill="white"/>', *parts, "</svg>\n"])
