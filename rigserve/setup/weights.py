"""Find where a model's weights come from, and how much of them each host will download."""

from pathlib import Path
from typing import NamedTuple

from rigserve.checkpoint.hub import Repository, Source
from rigserve.checkpoint.progress import Limits
from rigserve.models import shape_as_fetched
from rigserve.patches.loader.reader import Reader
from rigserve.placement.hardware.assign import assign_replicas
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.models.config import config_from_folder
from rigserve.placement.models.families.glm5 import as_converted
from rigserve.placement.models.shards import CONFIG, INDEX, Shards, stages_by_host
from rigserve.placement.plan import Layout

_ATTEMPTS = 2


class Download(NamedTuple):
    shards: int
    nbytes: int
    disk_bytes: int
    """The fetch takes at most this much disk. A converted shard is no larger than its source."""


class HubModel:
    """Describes a model on the hub as its hosts will hold it. Only its config and index are downloaded, to `folder`."""

    def __init__(self, source: Source, folder: Path) -> None:
        self.repository, self._folder = Repository(source, _ATTEMPTS), folder
        for name in {CONFIG, INDEX, "hf_quant_config.json"} & self.repository.files.keys():
            self.repository.download(name, folder / name, Reader())
        self.source, given = self.repository.source, config_from_folder(folder)
        self.converts, self.config = bool(as_converted(given)), as_converted(given) or given
        self.shape = shape_as_fetched(folder, f"{CONFIG} of {source.repository}")

    @property
    def default_path(self) -> str:
        return f"~/.rigserve/models/{self.source.repository.partition('/')[2]}-{str(self.source.revision)[:8]}"

    def downloads(self, rig: Rig, layout: Layout, replicas: int) -> dict[str, Download]:
        files, found = self.repository.files, {}
        shards = Shards(self._folder, layout) if INDEX in files else None
        small_bytes = sum(each.size for name, each in files.items() if name not in self.repository.shards)
        for host, stages in stages_by_host(*assign_replicas(layout, rig.hosts, replicas)).items():
            names = shards.of_stages(stages) if shards else self.repository.shards
            sizes = sorted(files[name].size for name in names if name in files)
            in_work = small_bytes + sum(sizes[-Limits().threads :]) if self.converts else 0
            found[host] = Download(len(sizes), sum(sizes) + small_bytes, sum(sizes) + small_bytes + in_work)
        return found
