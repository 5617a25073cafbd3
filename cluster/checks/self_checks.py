"""The plugin's checks of cards, kernels and links, and which of them a host needs before it loads a plan."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rigserve.cluster.checks.findings import Finding
from rigserve.cluster.checks.plugin_process import PluginProcessError, run_plugin
from rigserve.placement.launch.settings import Launch

LIMIT_S = 300


class SelfCheck(NamedTuple):
    name: str
    """A module of `rigserve.patches.self_check`."""
    cards: Mapping[int, str]
    """UUIDs by their index on the host. With none, the check runs on the CPU."""
    arguments: Mapping[str, Any] = {}

    @property
    def where(self) -> str:
        return f"GPU {', '.join(map(str, self.cards))}" if self.cards else "the CPU"

    def run(self, env: Mapping[str, str]) -> list[Finding]:
        arguments, uuids = [self.name, json.dumps(self.arguments)], list(dict.fromkeys(self.cards.values()))
        try:
            output = run_plugin("rigserve.patches.self_check", arguments, uuids, env, LIMIT_S)
        except PluginProcessError as error:
            if error.out_of_memory:
                return [Finding(self.name, "skipped", f"{self.where} has no room for the check; unload the model")]
            advice = "Look for Xids, and power-cycle the host" if error.hung else "See `rigserve doctor` on that host"
            return [Finding(self.name, "fail", f"the check on {self.where} {error}. {advice}")]
        return [Finding(self.name, *each) for each in json.loads(output.splitlines()[-1])]


def distinct_cards(gpus: Sequence[int], uuids: Sequence[str]) -> dict[int, str]:
    """A card that stands in for several GPUs counts once, under its first index."""
    return {gpus[uuids.index(uuid)]: uuid for uuid in dict.fromkeys(uuids)}


def peer_checks(launch: Launch) -> list[SelfCheck]:
    """`launch` holds one host's stages. A host without P2P needs none."""
    placements, (site,) = launch.plan.assignment.placements, launch.host_settings.values()
    cards = distinct_cards(
        [gpu for placement in placements for gpu in placement.gpus],
        [uuid for placement in placements for uuid in placement.uuids],
    )
    if not site.p2p or len(cards) < 2:
        return []
    # Only what decides the paths goes in, so that a pass outlasts a change of context or of model.
    stages = [
        stage.model_dump(include={"all_reduce"}) | {"gpu": "any", "layers": 1} for stage in launch.plan.layout.stages
    ]
    paths = launch.model_dump(mode="json", include={"plan", "host_settings", "on_cpu"})
    paths["host_settings"][placements[0].host]["model_path"] = ""
    paths["plan"]["layout"] = {"tp": launch.plan.layout.tp, "stages": stages, "context": 1}
    return [SelfCheck("peers", cards, {"gpus": list(cards)}), SelfCheck("collectives", cards, {"launch": paths})]


def kernel_checks(launch: Launch, sparse: bool, exl3: bool) -> list[SelfCheck]:
    """`launch` holds one host's stages. Only those of our kernels that they will run are checked."""
    layout = launch.plan.layout
    pairs = zip(layout.stages, launch.plan.assignment.placements, strict=True)
    placements = [placement for stage, placement in pairs if exl3 or (sparse and stage.kernels == "portable")]
    cards = distinct_cards(
        [gpu for placement in placements for gpu in placement.gpus],
        [uuid for placement in placements for uuid in placement.uuids],
    )
    caches = sorted({stage.kv_cache for stage in layout.stages if sparse and stage.kernels == "portable"})
    arguments = {"gpus": list(cards), "caches": caches, "dcp": layout.dcp > 1, "exl3": exl3}
    return [SelfCheck("kernels", cards, arguments)] if cards else []
