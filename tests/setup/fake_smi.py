"""Writes a stand-in for `nvidia-smi`, which answers the three questions that `rigserve init` asks."""

import shlex

CMP = "NVIDIA Graphics Device, 0x20C210DE, GPU-{uuid}, 65536, 626, 2, 16, 250.00, 8.0, 610.43.02"
LOCKED_CMP = CMP.replace("65536", "8192")
OTHER = "NVIDIA RTX A6000, 0x223010DE, GPU-{uuid}, 49140, [N/A], 4, 8, [N/A], 8.6, 550.54"


def _matrix(count, cell, end=""):
    head = (
        "\t\x1b[4m"
        + "\t".join(f"GPU{n}" for n in range(count))
        + f"{end and '	CPU Affinity	NUMA Affinity'}\x1b[0m"
    )
    rows = ("\t".join([f"GPU{a}", *(" X " if a == b else cell for b in range(count))]) + end for a in range(count))
    return "\n".join([head, *rows, "", "Legend:", "", "  X    = Self", "  NV#  = Connection over NVLinks"])


def write_smi(folder, *cards, peers="CNS", prefix="a"):
    """Write the program into `folder`. With no cards, it fails as it does when the driver has not loaded."""
    folder.mkdir(exist_ok=True)
    answers = {
        "--query-gpu*": "\n".join(card.format(uuid=f"{prefix}{number}") for number, card in enumerate(cards)),
        "'topo -m'": _matrix(len(cards), "PIX", "\t0-7\t0"),
        "'topo -p2p r'": _matrix(len(cards), peers),
    }
    cases = "".join(f"{pattern}) printf '%s\\n' {shlex.quote(text)} ;;\n" for pattern, text in answers.items())
    failure = 'echo "NVIDIA-SMI has failed because it couldn\'t communicate with the NVIDIA driver."; exit 9'
    (program := folder / "nvidia-smi").write_text(
        f'#!/bin/sh\ncase "$*" in\n{cases}esac\n' if cards else f"#!/bin/sh\n{failure}\n"
    )
    program.chmod(0o755)
