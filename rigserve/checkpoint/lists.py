"""List the checkpoint files that each host needs, for `rsync --files-from`, and read such lists back."""

from pathlib import Path
from typing import NamedTuple

from rigserve.common.errors import UserError
from rigserve.common.files import read_text
from rigserve.placement.hardware.assign import assign_replicas
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.shards import Shards, companions, is_plain_name, stages_by_host
from rigserve.placement.plan import Layout

_MAX_LIST_BYTES = 4 << 20
_COMMENT = ("#", ";")  # rsync skips lines that start with these.


class HostShards(NamedTuple):
    """This holds the stages that one host runs, and the files that it needs for them."""

    stages: list[int]
    files: list[str]
    nbytes: int | None
    """This is the files' total size, or None if the local folder lacks any of them."""

    @property
    def text(self) -> str:
        """Return the list as rsync reads it, with `./` before any name that would look like a comment."""
        return "".join(f"./{name}\n" if name.startswith(_COMMENT) else f"{name}\n" for name in self.files)


def shards_by_host(folder: Path, rig: Rig, layout: Layout, replicas: int) -> dict[str, HostShards]:
    """Return each host's files, with stages placed as the replicas would place them on an idle rig.

    Any host may run an API server, so every host gets the config, the tokenizer and the other small files.
    """
    shards, small_files = Shards(folder, layout), companions(folder)
    if not shards.index:
        raise UserError(f"{folder} holds neither safetensors weights nor their index")
    host_stages, found = stages_by_host(*assign_replicas(layout, rig.hosts, replicas)), {}
    for host in rig.hosts:
        stages = sorted(host_stages.get(host.name, ()))
        paths = [folder / name for name in small_files + shards.of_stages(stages)]
        nbytes = sum(path.stat().st_size for path in paths) if all(path.is_file() for path in paths) else None
        found[host.name] = HostShards(stages, [path.name for path in paths], nbytes)
    return found


def read_list(path: Path) -> list[str]:
    """Return the file names in a list, refusing any that lie outside the checkpoint's folder."""
    lines = (line.strip() for line in read_text(path, _MAX_LIST_BYTES).splitlines())
    names = [line.removeprefix("./") for line in lines if line and not line.startswith(_COMMENT)]
    for name in names:
        if not is_plain_name(name):
            raise UserError(f"{path} lists {name[:120]!r}, which is not a file in the checkpoint's folder")
    if not names:
        raise UserError(f"{path} lists no files")
    return names
