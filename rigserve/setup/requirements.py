"""Say what a host lacks, each with its remedy."""

import re
from collections.abc import Iterator, Mapping

from rigserve.checkpoint.units import format_size
from rigserve.cluster.host.probe import LOCKED_CMP_MIB
from rigserve.setup.inspection import Inspection

INSTALL_BYTES = 15 * 10**9
_MARLIN_DRIVER = 595
_PROGRAMS = {
    "gcc": "It has no C compiler, which Triton needs. Install gcc, as with `apt install gcc libc6-dev`",
    "rsync": "It has no rsync, with which `ray up` copies files. Install it, as with `apt install rsync`",
}


def card_problems(host: Inspection) -> Iterator[str]:
    """Yield what keeps the host's cards from being planned for."""
    if "nvidia-smi" not in host.lines("programs"):
        seen = "" if host.answers["nvidia devices"] != "0" else ", and no NVIDIA card is on its PCI bus"
        yield f"It has no NVIDIA driver{seen}. Install one, so that `nvidia-smi` lists the cards"
    elif not host.cards:
        said = " ".join(host.answers["cards"].split())[:200]
        yield f"Its NVIDIA driver shows no card ({said!r}). Make `nvidia-smi` work; after an update, reboot"
    cmps = [(index, card) for index, card in enumerate(host.cards) if card.spec["name"].startswith("cmp-170hx")]
    if locked := [str(index) for index, card in cmps if card.memory_mib < LOCKED_CMP_MIB]:
        yield (
            f"GPU {', '.join(locked)}: a CMP 170HX shows under {LOCKED_CMP_MIB:,} MiB, so it is not unlocked. "
            "Apply the unlock, and power-cycle the host; a reboot is not enough"
        )


def software_problems(host: Inspection, python: str) -> Iterator[str]:
    programs = host.lines("programs")
    yield from (remedy for name, remedy in _PROGRAMS.items() if name not in programs and (host.login or name == "gcc"))
    if host.login and not {"uv", "venv"} & set(programs):
        yield "It has neither uv nor Python's venv. Install one, as with `apt install python3-venv python3-dev`"
    if host.login and (version := ".".join(python.split(".")[:2])) in host.lines("no headers"):
        yield f"Its Python lacks the headers that Triton needs. Install them, as with `apt install python{version}-dev`"


def driver_warnings(host: Inspection) -> Iterator[str]:
    """Yield what may be no fault: a driver that has NVIDIA's compatibility libraries beside it, or a slower rig."""
    major = next((card.driver.partition(".")[0] for card in host.cards if card.sm >= 90), "")
    if major.isdigit() and int(major) < _MARLIN_DRIVER:
        yield (
            f"Driver {major} cannot load quantised weights on Hopper or Blackwell cards. Install {_MARLIN_DRIVER} or "
            "later, or put NVIDIA's compatibility libraries on LD_LIBRARY_PATH in the host's `env` in the rig file"
        )
    if len(host.cards) > 1 and not host.has_peer_access and not re.search(r"\bNV\d", host.answers["topology"]):
        yield (
            "Its cards have no peer access, so the plan sends their traffic through the CPU, which is slower. "
            "docs/cluster.md says how CMP cards get it"
        )


def folder_problems(host: Inspection, source: str | None) -> Iterator[str]:
    """Yield what is wrong with the model's folder. With no `source`, it must hold the model already."""
    occupied = bool(host.answers["model files"])
    if not source:
        if host.model_path.startswith(("/", "~")) and not occupied:
            yield f"{host.model_path} holds no model. Copy it there, as `rigserve checkpoint shards` shows"
    elif occupied and f'"{source}"' not in host.answers["model source"]:
        yield (
            f"{host.model_path} holds something other than {source}. Choose another folder with --model-path, "
            "or give --no-fetch to serve what is there"
        )
    elif not host.disk("model").writable:
        yield f"Its user cannot write to {host.model_path}. Change its owner, or choose another with --model-path"


def token_problems(host: Inspection, repository: str, env: Mapping[str, str]) -> Iterator[str]:
    """Yield what keeps the host from a repository that needs a token. `env` is the host's in the rig file."""
    if "token" not in host.lines("state") and "HF_TOKEN" not in env:
        yield f"It has no token for {repository}. Save one there as ~/.cache/huggingface/token"


def disk_problems(host: Inspection, weight_bytes: int) -> Iterator[str]:
    """Yield each disk that lacks room for the install, and for the `weight_bytes` of a whole fetch."""
    home, model = host.disk("home"), host.disk("model")
    install = INSTALL_BYTES if host.login and "current" not in host.lines("state") else 0
    weights = max(weight_bytes - 1024 * int(host.answers["model bytes"] or 0), 0)
    if home.device == model.device:
        needs = {"its home folder" if not weights else host.model_path: (home, install + weights)}
    else:
        needs = {"its home folder": (home, install), host.model_path: (model, weights)}
    for place, (disk, needed) in needs.items():
        if needed > disk.free_bytes:
            yield (
                f"The disk of {place} has {format_size(disk.free_bytes)} free, and needs {format_size(needed)}. "
                f"Free {format_size(needed - disk.free_bytes)}"
                + ", or put the weights on another disk with --model-path"
                * (place == host.model_path)
            )
