"""Choose and run the plugin's slow checks of cards, kernels and links, which a host must pass before a load."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rigserve.cluster.checks.findings import Finding
from rigserve.cluster.checks.plugin_process import PluginProcessError, run_plugin
from rigserve.placement.launch.settings import Launch
from rigserve.placement.models.families.glm5_flash import Glm5Flash
from rigserve.placement.plan import StagePlacement

LIMIT_S = 300


class SelfCheck(NamedTuple):
    """A SelfCheck describes one slow check, which runs in a separate process."""

    name: str
    """This names a module of `rigserve.patches.self_check`."""
    cards: Mapping[int, str]
    """This maps each card's index on the host to its UUID. With no cards, the check runs on the CPU."""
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
    """Map GPU indices to UUIDs. A card that stands in for several GPUs appears once, under its first index."""
    return {gpus[uuids.index(uuid)]: uuid for uuid in dict.fromkeys(uuids)}


def _cards_of(placements: Sequence[StagePlacement]) -> dict[int, str]:
    gpus = [gpu for placement in placements for gpu in placement.gpus]
    return distinct_cards(gpus, [uuid for placement in placements for uuid in placement.uuids])


def peer_checks(launch: Launch) -> list[SelfCheck]:
    """Return the checks of P2P copies and collectives for `launch`, which holds one host's stages.

    A host without P2P, or with one card, needs none.
    """
    placements, (settings,) = launch.plan.assignment.placements, launch.host_settings.values()
    cards = _cards_of(placements)
    if not settings.p2p or len(cards) < 2:
        return []
    # The arguments hold only what decides the communication paths, so a pass stays valid for another context or model.
    stages = [
        stage.model_dump(include={"all_reduce"}) | {"gpu": "any", "layers": 1} for stage in launch.plan.layout.stages
    ]
    paths = launch.model_dump(mode="json", include={"plan", "host_settings", "on_cpu"})
    paths["host_settings"][placements[0].host]["model_path"] = ""
    paths["plan"]["layout"] = {"tp": launch.plan.layout.tp, "stages": stages, "context": 1}
    return [SelfCheck("peers", cards, {"gpus": list(cards)}), SelfCheck("collectives", cards, {"launch": paths})]


def kernel_checks(launch: Launch, sparse: bool, exl3: bool) -> list[SelfCheck]:
    """Return the check of those of our kernels that `launch` will run, if any. It holds one host's stages."""
    layout = launch.plan.layout
    pairs = zip(layout.stages, launch.plan.assignment.placements, strict=True)
    placements = [placement for stage, placement in pairs if exl3 or (sparse and stage.kernels == "portable")]
    cards = _cards_of(placements)
    caches = sorted({stage.kv_cache for stage in layout.stages if sparse and stage.kernels == "portable"})
    arguments = {"gpus": list(cards), "caches": caches, "dcp": layout.dcp > 1, "exl3": exl3}
    if layout.family == Glm5Flash.NAME:
        arguments["flash"] = True
    return [SelfCheck("kernels", cards, arguments)] if cards else []
