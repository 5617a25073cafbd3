"""Parses and writes the text of `nvidia-smi topo -m`. A mistake raises ValueError with its line and a remedy."""

import re
from collections.abc import Sequence
from itertools import combinations, takewhile

MAX_GPUS = 64

# The header is underlined. Pasting often drops the escape character, or spells it out, and keeps the rest.
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\e|\\033|\\x1b|\\u001b|[←␛\ufffd])?\[[0-9;]{0,12}m")
_DECORATION = re.compile(r"[|>`*\"\u200b\ufeff]")
_GPU = re.compile(r"GPU\d{1,4}", re.ASCII)
_LINK = re.compile(r"X|NV[1-9]\d?|PIX|PXB|PHB|NODE|SYS", re.ASCII)
_PEER_STATUS = {"OK", "CNS", "GNS", "TNS", "NS", "DR"}
_AGAIN = "save the whole output again with: nvidia-smi topo -m > FILE"

Matrix = tuple[tuple[str, ...], ...]


def _cells(number: int, words: list[str], count: int) -> tuple[str, ...]:
    # Old drivers print SOC for SYS.
    cells = tuple("SYS" if word == "SOC" else word for word in words[1 : count + 1])
    for column, cell in enumerate(cells):
        if cell in _PEER_STATUS:
            raise ValueError(f"line {number}: this is the output of 'topo -p2p'; {_AGAIN}")
        if not _LINK.fullmatch(cell):
            raise ValueError(
                f"line {number}: {words[0]} to GPU{column} is {cell[:20]!r}, "
                "which is not X, NV#, PIX, PXB, PHB, NODE or SYS; a cell is mistyped or missing"
            )
    if len(cells) < count:
        raise ValueError(f"line {number}: the row of {words[0]} stops after {len(cells)} of {count} links; {_AGAIN}")
    return cells


def _numa(header: list[str], words: list[str]) -> int | None:
    """Return a row's NUMA node. Its cell is counted from the right, because the CPU Affinity cell may be empty."""
    titles = " ".join(header)
    if "NUMA AFFINITY" not in titles:
        return None
    devices = len(list(takewhile(lambda word: word not in ("CPU", "NUMA"), header)))
    tail = words[1 + devices :]
    back = 2 if "NUMA ID" in titles else 1
    return int(tail[-back]) if len(tail) >= back and re.fullmatch(r"[0-9]{1,4}", tail[-back]) else None


def parse_matrix(text: str) -> tuple[Matrix, tuple[int | None, ...]]:
    """Return the links between GPUs and each GPU's NUMA node. Prompts, NICs and the legend are ignored."""
    clean = _DECORATION.sub(" ", _COLOUR.sub("", text)).upper()
    lines = [(number, line.split()) for number, line in enumerate(clean.splitlines(), 1)]
    lines = [(number, words) for number, words in lines if words and _GPU.fullmatch(words[0])]
    if not lines:
        raise ValueError(f"no GPU matrix found; {_AGAIN}")
    (number, header), *rows = lines
    if header[1:2] and _LINK.fullmatch(header[1]):
        raise ValueError(f"line {number}: the header line (GPU0 GPU1 ...) is missing above this row; {_AGAIN}")
    names = list(takewhile(_GPU.fullmatch, header))
    count = len(names)
    if count > MAX_GPUS:
        raise ValueError(f"line {number}: {count} GPUs are more than the limit of {MAX_GPUS} a host")
    if names != [f"GPU{index}" for index in range(count)]:
        raise ValueError(f"line {number}: the columns must run from GPU0 to GPU{count - 1} in order; {_AGAIN}")

    links = []
    for index, (number, words) in enumerate(rows):
        if index == count:
            raise ValueError(
                f"line {number}: {words[0]} comes after the {count} rows that the header announces; "
                "keep one whole matrix in a file"
            )
        if words[0] != names[index]:
            raise ValueError(f"line {number}: expected the row of {names[index]} but found {words[0]}; {_AGAIN}")
        links.append(_cells(number, words, count))
        if [column for column, cell in enumerate(links[-1]) if cell == "X"] != [index]:
            raise ValueError(f"line {number}: the row of {words[0]} must have X in its own column only; {_AGAIN}")
    if len(links) < count:
        raise ValueError(f"line {number}: the matrix is cut off after {len(links)} of {count} rows; {_AGAIN}")
    for a, b in combinations(range(count), 2):
        if links[a][b] != links[b][a]:
            raise ValueError(
                f"line {rows[b][0]}: the matrix is not symmetric: GPU{b} to GPU{a} is {links[b][a]}, "
                f"but GPU{a} to GPU{b} is {links[a][b]} on line {rows[a][0]}; correct one of them"
            )
    return tuple(links), tuple(_numa(header, words) for _, words in rows)


def format_matrix(links: Sequence[Sequence[str]], numa: Sequence[int | None]) -> str:
    table = [["", *(f"GPU{index}" for index in range(len(links)))]]
    table += [[f"GPU{index}", *row] for index, row in enumerate(links)]
    if any(node is not None for node in numa):
        for row, cell in zip(table, ["NUMA Affinity", *numa], strict=True):
            row.append("N/A" if cell is None else str(cell))
    return "".join(" ".join(cell.ljust(5) for cell in row).rstrip() + "\n" for row in table)
