"""Derives vLLM's flags, each process's environment and Ray's bundles from a Plan."""

import json
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

from pydantic import Field

from rigserve.placement.hardware.rig import Host
from rigserve.placement.hardware.topology import has_peer_access
from rigserve.placement.models.family import default_flags
from rigserve.placement.models.quantization import has_integer_activations
from rigserve.placement.models.recognise import planned_family
from rigserve.placement.plan import BLOCK_TOKENS, VLLM_CACHE_TYPES, Assignment, Frozen, Plan

EXECUTOR_CLASS = "rigserve.patches.executor.planned.PlannedExecutor"
EARLY_START = "rigserve.patches.executor.early:start_early"
SCHEDULER_CLASS = "rigserve.patches.scheduler.pipeline.PipelineScheduler"
DEEP_SCHEDULER_CLASS = "rigserve.patches.scheduler.deep.DeepScheduler"
EARLIER_TOKENS_ARGUMENT = "rigserve_earlier_tokens"
"""In this extra argument of a request, a replica gives our schedulers the tokens of an answer that it continues."""
DISK_CACHE_VARIABLE = "RIGSERVE_DISK_CACHE_DIR"
INDEX_LOGITS_MIB = 128
"""The indexer scores as many tokens at once as fit in this much memory."""

DEFAULT_ENV = {
    # FlashInfer would otherwise ask NVIDIA's servers for kernels. Only an empty value undoes this.
    "FLASHINFER_NO_DOWNLOAD": "1",
    # vLLM prefers these two wherever it finds nvcc, and then compiles them for minutes after the load.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    # vLLM takes only OpenAI's four, and Anthropic's clients send more.
    "VLLM_MAX_STOP_STRINGS": "256",
}
"""Every process that imports vLLM gets these variables. A host's `env` overrides them."""

RankPhase = Literal[
    "starting ranks",
    "connecting ranks",
    "checking links",
    "loading weights",
    "sizing the cache",
    "warming up",
    "starting the API",
]
RANK_PHASES: tuple[str, ...] = get_args(RankPhase)

_CONFIG_KEY = "rigserve"
_CPU_POOL_TOKENS = 16384


def unquantised_cache_type(dtype: object) -> str:
    """Return vLLM's name for a KV cache in the model's own type, which is given as torch's dtype or by its name.

    With `auto`, a checkpoint may turn the cache into an FP8 one. vLLM has no other name for an fp32 cache.
    """
    name = str(dtype).removeprefix("torch.")
    return name if name in ("bfloat16", "float16") else "auto"


def store_name(keeper: str, host: int) -> str:
    """Return the name of a keeper's socket on one of its replica's hosts, which are numbered in the stages' order."""
    return f"{keeper}-{host}"


class HostSettings(Frozen):
    """What a rank needs to know of its host."""

    address: str | None
    interface: str | None
    """A rig file may leave out this and the address. A host that has joined a cluster knows both."""
    model_path: str
    memory_utilization: float
    read_mb_s: float | None = None
    p2p: bool | None = None
    env: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, host: Host, model_path: str) -> Self:
        settings = {name: getattr(host, name) for name in cls.model_fields}
        return cls(**settings | {"model_path": model_path})


class Launch(Frozen):
    """A Plan whose cards are claimed, with all else that its processes need. It travels in vLLM's config."""

    plan: Plan
    host_settings: dict[str, HostSettings]
    on_cpu: bool
    bundles: tuple[int, ...] = ()
    """For each rank, the bundle of the placement group that holds its card."""
    rdma: bool = False
    progress_key: str = ""
    """The ranks report their phase under this key in Ray's key-value store. It is empty outside a cluster."""
    keeper: str = ""
    """This names the process that keeps the ranks' weights for a restart, if there is one."""

    @classmethod
    def of(cls, vllm_config: Any) -> Self:
        return cls.model_validate(vllm_config.additional_config[_CONFIG_KEY])

    @property
    def worker_class(self) -> str:
        return "rigserve.patches.cpu.worker.CpuWorker" if self.on_cpu else "rigserve.patches.worker.gpu.GpuWorker"

    @property
    def scheduler_class(self) -> str:
        return DEEP_SCHEDULER_CLASS if self.plan.layout.context_drafts else SCHEDULER_CLASS

    def host_settings_of(self, rank: int) -> HostSettings:
        return self.host_settings[self.plan.placement_of(rank).host]

    def uuid_of(self, rank: int) -> str | None:
        uuids = self.plan.placement_of(rank).uuids
        return uuids[rank % self.plan.layout.tp] if uuids else None

    def ranks_on_card(self, rank: int) -> int:
        """Return how many ranks use this rank's card. Stages share a card only to try a pipeline on too few cards."""
        uuid = self.uuid_of(rank)
        return sum(self.uuid_of(other) == uuid for other in range(self.plan.layout.ranks)) if uuid else 1

    def ranks_on_host(self, rank: int) -> int:
        host = self.plan.placement_of(rank).host
        return self.plan.layout.tp * sum(placement.host == host for placement in self.plan.assignment.placements)

    def store_of(self, rank: int) -> str | None:
        """Return the socket to which the rank hands its weights, or None if they are not kept."""
        host = self.plan.assignment.hosts.index(self.plan.placement_of(rank).host)
        return store_name(self.keeper, host) if self.keeper else None

    def activity_key(self, stage: int) -> str:
        """Return the key in Ray's key-value store under which a running stage keeps its counts."""
        return f"activity/{self.progress_key}/{stage}"

    def additional_config(self) -> dict[str, Any]:
        return {_CONFIG_KEY: self.model_dump(mode="json")}

    def lasting_config(self) -> dict[str, Any]:
        """Return `additional_config` without what differs from one start to the next on the same cards."""
        return self.model_copy(update={"bundles": (), "progress_key": "", "keeper": ""}).additional_config()

    def vllm_args(self, config: Mapping[str, Any]) -> list[str]:
        """Return vLLM's flags, given the model's config.json. The user's flags come after these, and so win."""
        layout = self.plan.layout
        family = planned_family(config, layout)
        # Marlin does not run checkpoints whose activations are integers.
        marlin = (not family or family.USES_MARLIN) and not has_integer_activations(
            config.get("quantization_config") or {}
        )
        flags: dict[str, object] = {
            "tensor-parallel-size": layout.tp,
            "pipeline-parallel-size": len(layout.stages),
            # Our executor is handed over as a class. Any other name here fails vLLM's check of the local card count.
            "distributed-executor-backend": "ray",
            "worker-cls": self.worker_class,
            "scheduler-cls": self.scheduler_class,
            "max-model-len": layout.context,
            "max-num-seqs": layout.max_seqs,
            "max-num-batched-tokens": layout.max_batched_tokens,
            # Left to itself, each card type would pick its own page size and row format.
            "block-size": BLOCK_TOKENS,
            "kv-cache-dtype": self._cache_type(config),
            # Only newer cards enter the autotuner's barriers, so a mixed engine would hang in them.
            "no-enable-flashinfer-autotune": None,
            # The pool is sized by `memory_utilization`, as planned, and not mapped through the driver.
            "no-enable-extensible-kv-cache": None,
            "enable-prompt-tokens-details": None,
        }
        if layout.dcp > 1:
            # Our attention does its own all-to-all. With vLLM's, every head's values would be copied to every rank.
            flags |= {"decode-context-parallel-size": layout.dcp, "dcp-comm-backend": "ag_rs"}
        if self.on_cpu:
            pool_pages = max(layout.context, _CPU_POOL_TOKENS) // layout.page_tokens + 2
            flags |= {"dtype": "float32", "enforce-eager": None, "num-gpu-blocks-override": pool_pages}
        elif marlin:
            # vLLM would choose by the card and the installed packages, and some of its choices quantise activations.
            # Our tuned kernels read Marlin's layouts, and the planner's speeds assume them.
            flags |= {"moe-backend": "marlin", "linear-backend": "marlin"}
        if len({(stage.gpu, stage.kernels) for stage in layout.stages}) > 1:
            # vLLM's own attention may prefill a short prompt densely, and then selects no keys for the next stage.
            flags["attention-config.sparse_mla_force_mqa"] = "true"
        flags |= family.vllm_flags(layout) if family else default_flags(str(config.get("model_type")), layout)
        if layout.offloads_kv:
            flags["kv-transfer-config"] = json.dumps(self._kv_connector())
        return [f"--{name}" if value is None else f"--{name}={value}" for name, value in flags.items()]

    def _cache_type(self, config: Mapping[str, Any]) -> str:
        if (cache := self.plan.layout.stages[0].kv_cache) != "bf16":
            return VLLM_CACHE_TYPES[cache]
        is_fp16 = (config.get("dtype") or config.get("torch_dtype")) == "float16"
        return unquantised_cache_type("float32" if self.on_cpu else "float16" if is_fp16 else "bfloat16")

    def _kv_connector(self) -> dict[str, object]:
        layout = self.plan.layout
        if not layout.disk_cache_bytes:
            return self._host_cache()
        module = "rigserve.patches.disk_cache.connector"
        ours = {"kv_connector_module_path": module, "kv_role": "kv_both"}
        spec = {
            "spec_module_path": module,
            "spec_name": "DiskSpec",
            # A page's buffer is taken from when its step is scheduled until a few steps after that has ended.
            "buffer_tokens": (len(layout.stages) + 6) * layout.max_batched_tokens,
        }
        connector: dict[str, object] = {**ours, "kv_connector": "DiskConnector", "kv_connector_extra_config": spec}
        if layout.host_cache_tokens:
            both = {"connectors": [self._host_cache(), connector]}
            connector = {**ours, "kv_connector": "LongestHitConnector", "kv_connector_extra_config": both}
        return connector | {"kv_load_failure_policy": "recompute"}

    def _host_cache(self) -> dict[str, object]:
        spec = {
            "spec_module_path": "rigserve.patches.host_cache.spec",
            "spec_name": "PagedSpec",
            "tokens": self.plan.layout.host_cache_tokens,
            "ranks_on_host": [self.ranks_on_host(rank) for rank in range(self.plan.layout.ranks)],
        }
        return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": spec}

    def engine_env(self, host_env: Mapping[str, str]) -> dict[str, str]:
        """Return the variables of every engine process. The host's override our defaults, and the plan's win."""
        env = {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
            "VLLM_PP_LAYER_PARTITION": ",".join(map(str, self.plan.layout.split)),
            "VLLM_PP_TRANSPORT": "nccl",
            "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": str(INDEX_LOGITS_MIB),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "RIGSERVE_CPU_ENGINE": str(int(self.on_cpu)),
        }
        if self.plan.layout.dcp > 1:
            env["VLLM_USE_DIRECT_DCP_Q_GATHER"] = "0"  # It would set up buffers that need NVLink, and go unused.
        if self.on_cpu:
            env |= {"TRITON_INTERPRET": "1", "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1"}
        return {**DEFAULT_ENV, **host_env, **env}

    def rank_env(self, rank: int) -> dict[str, str]:
        """Return our defaults for the rank's network and cards, overridden by `engine_env`."""
        settings, placement = self.host_settings_of(rank), self.plan.placement_of(rank)
        p2p = has_peer_access(settings.p2p, placement.link)
        rdma = self.rdma and len(self.plan.assignment.hosts) > 1
        env = {
            # Off Ampere the driver compiles Marlin at first use, and its default cache is too small to keep that.
            "CUDA_CACHE_MAXSIZE": str(4 << 30),
            "NCCL_IB_DISABLE": str(int(not rdma)),
            "NCCL_P2P_DISABLE": str(int(not p2p)),
            # The custom all-reduce shares buffers between processes, which expandable segments cannot be. vLLM
            # also refuses them beside a host cache or a disk cache.
            "PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{not (p2p or self.plan.layout.offloads_kv)}",
        }
        if settings.address:
            env["VLLM_HOST_IP"] = settings.address
        if settings.interface:
            # Without the `=`, NCCL takes the name as a prefix.
            env |= {"GLOO_SOCKET_IFNAME": settings.interface, "NCCL_SOCKET_IFNAME": f"={settings.interface}"}
        if p2p:
            env |= {"NCCL_P2P_LEVEL": "SYS", "NCCL_PROTO": "LL,LL128,Simple"}
        if settings.p2p is False:
            # These two all-reduces go over NVLink whatever NCCL_P2P_DISABLE says.
            env |= {"NCCL_NVLS_ENABLE": "0", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}
        if p2p and rdma:
            env["NCCL_NET_GDR_LEVEL"] = "SYS"
        if self.ranks_on_card(rank) > 1:
            env["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks of one host on one card.
        return env | self.engine_env(settings.env)

    def host_env(self, host: str) -> dict[str, str]:
        """Return the environment of the host's first rank."""
        hosts = [placement.host for placement in self.plan.assignment.placements]
        return self.rank_env(hosts.index(host) * self.plan.layout.tp)

    def on_host(self, host: str) -> Self:
        """Return this launch with only the host's stages, for checks that run on one host."""
        pairs = zip(self.plan.layout.stages, self.plan.assignment.placements, strict=True)
        stages, placements = zip(
            *((stage, placement) for stage, placement in pairs if placement.host == host), strict=True
        )
        plan = Plan(
            layout=self.plan.layout.model_copy(update={"stages": stages}), assignment=Assignment(placements=placements)
        )
        return type(self)(plan=plan, host_settings={host: self.host_settings[host]}, on_cpu=self.on_cpu)

    def local_rank(self, rank: int) -> int:
        """Return the index of the rank's card among its visible cards."""
        uuid = self.uuid_of(rank)
        return (
            rank % self.plan.layout.tp if self.on_cpu or not uuid else self.visible_cards(rank).split(",").index(uuid)
        )

    def visible_cards(self, rank: int) -> str:
        """Return the rank's CUDA_VISIBLE_DEVICES: its own stage first, then the replica's other cards on its host.

        vLLM reads the capability of the first visible card, and tests peer access among the first `tp`.
        """
        own = self.plan.placement_of(rank)
        placements = [own, *(placement for placement in self.plan.assignment.placements if placement.host == own.host)]
        return (
            "" if self.on_cpu else ",".join(dict.fromkeys(uuid for placement in placements for uuid in placement.uuids))
        )


def bundles(plan: Plan) -> list[tuple[str, dict[str, float]]]:
    """Return one placement-group bundle for each rank, with the host that must hold it."""
    return [(plan.placement_of(rank).host, {"GPU": 1.0}) for rank in range(plan.layout.ranks)]
