"""Chooses the KV cache format, kernels and all-reduce that a group of cards would run."""

from dataclasses import dataclass

from rigserve.common.errors import UserError
from rigserve.placement.hardware.cards import CPU, GpuSpec, pcie_gb_s
from rigserve.placement.hardware.groups import Group
from rigserve.placement.hardware.topology import distance, has_peer_access, is_nvlink
from rigserve.placement.models.family import ModelFamily
from rigserve.placement.models.shape import ModelShape
from rigserve.placement.options import PlanOptions
from rigserve.placement.plan import AllReduce, Kernels, KvCache, Stage


@dataclass(frozen=True)
class StageConfig:
    """Everything that affects a stage's cost, except its layers. Equal configs cost the same on any host."""

    card: GpuSpec
    tp: int
    link: str
    crowd: int
    p2p: bool | None
    pcie_gb_s: float
    power_cap_w: float | None
    utilization: float
    kv_cache: KvCache
    kernels: Kernels
    all_reduce: AllReduce

    @property
    def peer_access(self) -> bool:
        return has_peer_access(self.p2p, self.link)

    @property
    def uses_nvlink(self) -> bool:
        return self.peer_access and is_nvlink(self.link)

    def stage(self, layers: int) -> Stage:
        return Stage(
            gpu=self.card.name,
            layers=layers,
            link=self.link,
            kv_cache=self.kv_cache,
            kernels=self.kernels,
            all_reduce=self.all_reduce,
        )


def cannot_run_on(card: GpuSpec, family: ModelFamily) -> str | None:
    """Return why the model does not run on this card, or None if it does."""
    if not (problem := family.card_problem(card.sm)):
        return None
    return f"{problem}, and {'this is the CPU engine' if card.name == CPU else f'{card.name} is sm_{card.sm}'}"


def _stock_cache(card: GpuSpec, family: ModelFamily, options: PlanOptions) -> KvCache:
    """Return the KV cache format of a model that has no choice of kernels."""
    if not options.estimate and (problem := cannot_run_on(card, family)):
        raise UserError(problem)
    formats = family.cache_formats(card.sm)
    if (cache := options.kv_cache or formats[0]) not in formats:
        raise UserError(f"this model needs --kv-cache {' or '.join(formats)} on {card.name}, not {cache}")
    return cache


def _cache_and_kernels(
    card: GpuSpec, family: ModelFamily, options: PlanOptions, eight_bit: bool
) -> tuple[KvCache, Kernels]:
    """`auto` means our kernels on every card, because vLLM's own sparse attention compiles with nvcc at start-up."""
    if not family.portable:
        return _stock_cache(card, family, options), family.KERNELS
    if options.kernels == "stock":
        cache = options.kv_cache or ("fp8" if eight_bit else "bf16")
        if cache in family.cache_formats(card.sm):
            return cache, "stock"
        has = " or ".join(family.cache_formats(card.sm))
        raise UserError(
            f"vLLM's own sparse attention {f'reads only {has}, not {cache},' if has else 'does not run'} "
            f"on {card.name}; use --kernels auto"
        )
    if card.name != CPU and card.sm < 80:
        raise UserError(f"a sparse model needs sm_80 or later, and {card.name} is sm_{card.sm}")
    return options.kv_cache or ("int8" if eight_bit else "bf16"), "portable"


def stock_has_custom(tp: int, link: str) -> bool:
    """Return whether vLLM uses its custom all-reduce for such a group, given peer access."""
    return tp == 2 or (is_nvlink(link) and tp in (4, 6, 8))


def _all_reduce(group: Group, options: PlanOptions) -> AllReduce:
    tp = len(group.gpus)
    if tp == 1 or options.all_reduce == "nccl":
        return "nccl"
    if options.all_reduce == "custom":
        if group.card.name == CPU:
            raise UserError("the CPU engine has no custom all-reduce; use --all-reduce auto")
        if not group.peer_access:
            lack = "has neither" if group.host.p2p is None else "does without peer access"
            raise UserError(
                f"the custom all-reduce needs P2P or NVLink, and {group.host.name} {lack}; "
                "use --all-reduce auto, or set 'p2p: true' if the host has it"
            )
        return "custom"
    close = distance(group.link) <= distance("PXB") and group.card.name != CPU
    return "custom" if close and group.peer_access and stock_has_custom(tp, group.link) else "nccl"


def stage_config_for(group: Group, shape: ModelShape, options: PlanOptions, eight_bit: bool) -> StageConfig:
    """Return the group's config, or raise UserError if its cards cannot run what the options ask for.

    `eight_bit` chooses between an 8-bit KV cache and bf16, unless the options name a format.
    """
    host, card, tp = group.host, group.card, len(group.gpus)
    if tp % (options.dcp or 1):
        raise UserError(f"--dcp {options.dcp} must divide the TP size, and so cannot go with TP{tp}")
    if options.draft_weights not in (None, "bf16") and (problem := shape.draft_problem(tp)):
        raise UserError(f"--draft-weights {options.draft_weights} is impossible: {problem}; use bf16")
    cache, kernels = _cache_and_kernels(card, shape.family, options, eight_bit)
    return StageConfig(
        card=card,
        tp=tp,
        link=group.link,
        crowd=group.crowd,
        p2p=host.p2p,
        pcie_gb_s=min(pcie_gb_s(host.pcie or host.cards[gpu].pcie) for gpu in group.gpus),
        power_cap_w=host.power_cap_w,
        utilization=host.memory_utilization,
        kv_cache=cache,
        kernels=kernels,
        all_reduce=_all_reduce(group, options),
    )
