"""Defines the engine deployment. A replica claims its cards, runs vLLM on them, and answers with vLLM's HTTP app."""

import asyncio
import json
import logging
import os
import time
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import ray
from ray import serve

from rigserve.cluster.host.node import Node
from rigserve.cluster.runtime.claim import Claim, claim
from rigserve.cluster.runtime.keeping import Keeping
from rigserve.cluster.runtime.survey import installed_on
from rigserve.cluster.state.background import Latest, Writer
from rigserve.cluster.state.progress import Reporter, forget_failures, read_progress
from rigserve.common.errors import HostError, PlacementError, StartError
from rigserve.common.imports import without_gc
from rigserve.placement.cost.deployed import Deployed
from rigserve.placement.hardware.rig import Network, Rig
from rigserve.placement.launch.settings import EARLY_START, Launch
from rigserve.placement.replanner import changes
from rigserve.serve_apps.protocol import link
from rigserve.serve_apps.protocol.ports import bind_to_node_address
from rigserve.serve_apps.protocol.service import Model
from rigserve.serve_apps.replica.activity import ActivityReporter
from rigserve.serve_apps.replica.launching import (
    Survey,
    cards_for_api,
    launch_for,
    replicas_possible,
    survey,
    wait_for_hosts,
)
from rigserve.serve_apps.replica.link_server import Handler, LinkServer
from rigserve.serve_apps.replica.preparing import (
    copy_companions,
    read_model_config,
    require_ready_hosts,
    require_weights,
    tune_hosts,
)
from rigserve.serve_apps.replica.replanning import replan
from rigserve.serve_apps.replica.start_summary import start_summary, with_tuning
from rigserve.serve_apps.replica.start_watch import StartWatch
from rigserve.serve_apps.replica.succession import is_replica_expected, is_replica_stopping
from rigserve.serve_apps.replica.supervision import Supervision, stages_of

if TYPE_CHECKING:
    from rigserve.serve_apps.replica.vllm_server import VllmServer

PROBE_S = 30
"""An engine that takes longer than this over one step counts as stuck."""
_PROBE_EVERY_S, _REPROBE_S = 10, 5
_DRAIN_POLL_S = 1
_WATCH_S = 0.5
_SURVEY_S = 5  # Serve drops statistics that take 10 s.
_LAST_WRITE_S = 30
_log = logging.getLogger("ray.serve")


class Engine:
    """Runs one replica. Serve calls `check_health`, `record_autoscaling_stats` and `__del__` by name.

    Once the link is open, this loop streams tokens, so nothing on it may wait for Ray, NVML or a file.
    """

    claim: Claim | None = None
    _next_probe_s = 0.0
    server: "VllmServer"

    async def __init__(self, settings: Model) -> None:  # type: ignore[misc]
        bind_to_node_address()
        self.settings, self.stuck = settings, False
        self.draining, self.queued = False, 0.0
        self.name = serve.get_replica_context().replica_id.unique_id
        self.progress, self.supervision = Reporter(self.name), Supervision(self.name, settings)
        self._writer, self._possible = Writer(), Latest(self._count_possible, 0, _SURVEY_S)
        self._notes: list[str] = []
        self._kept_stages: list[int] = []
        self._survey = Survey([], [], [])
        self._ruled_out: dict[str, str] = {}
        self._watch = StartWatch(
            Node.here().host.name, settings.start_deadline_s, settings.connect_deadline_s, time.monotonic()
        )
        try:
            await self._start_under_watch()
        except Exception as error:
            failure = self.progress.fail(error)
            self.supervision.record_failure(failure.message)
            self._release()
            # `serve status` shows this whole, so the message should not sit under a chain of tracebacks.
            raise StartError(failure.message) from (None if failure.is_user_error else error)
        self.progress.clear()

    async def _start_under_watch(self) -> None:
        """Run `_start`, time its phases, and raise `TimeoutError` if it passes a deadline."""
        self.progress.phase("claiming cards")
        starting = asyncio.create_task(self._start())
        try:
            while not starting.done():
                await asyncio.wait([starting], timeout=_WATCH_S)
                if progress := (await asyncio.to_thread(read_progress)).get(self.name):
                    self._watch.observe(progress, time.monotonic())
        finally:
            starting.cancel()
        kernels = starting.result()
        self.supervision.record_start(kernels, self._notes, self._watch.phases_s, self._kept_stages)
        for line in start_summary(kernels, self._watch.phases_s, self._kept_stages):
            _log.info(line)

    async def _start(self) -> list[dict[str, Any]]:
        """Start on the best hosts that pass their checks. Return a description of each stage's kernels."""
        await self.supervision.wait_until_allowed(self.progress.phase)
        await asyncio.to_thread(wait_for_hosts, self.settings, self.progress.phase)
        while True:
            try:
                return await self._claim_and_load()
            except HostError as error:
                self._ruled_out |= error.reasons
                if not self._survey.without(self._ruled_out).holds(self.settings.layout):
                    raise
                self.supervision.record_stop()
                self._release()

    async def _claim_and_load(self) -> list[dict[str, Any]]:
        self.progress.phase("claiming cards")
        self.claim = claimed = await asyncio.to_thread(self._claim)
        self.progress.phase("checking the model")
        here, launch = Node.here(), launch_for(self.settings, claimed, self.progress.key)
        self._set_environment(here, launch, claimed)
        await asyncio.to_thread(require_weights, self.settings, launch, claimed.nodes, self.progress.phase)
        model = await asyncio.to_thread(self._model_for_api, here, claimed)
        config = await asyncio.to_thread(read_model_config, model)
        self.supervision.record_claim(claimed, self.settings.rdma, self._notes)
        forget_failures()
        await self.supervision.pause(self.progress.phase)
        self.progress.phase("checking the model")
        self._installed = await asyncio.to_thread(installed_on, launch, claimed.nodes)
        untuned = await asyncio.to_thread(self._prepare_hosts, launch, claimed, config)

        self.progress.phase("starting the engine")
        self._watch.begin_load(launch, time.monotonic())
        self.server = await asyncio.to_thread(self._load, launch, model, config, claimed)
        await self.server.open()
        kernels, self._kept_stages = await self.server.kernels_by_stage(), await self.server.kept_stages()
        await self._open_link(self.server.app)
        return [with_tuning(stage, why_not) for stage, why_not in zip(kernels, untuned, strict=True)]

    def _model_for_api(self, here: Node, claimed: Claim) -> str:
        """Return where this process finds the config and the tokenizer. Serve may have put it on any host."""
        first = claimed.nodes[claimed.plan.assignment.placements[0].host]
        holders = claimed.nodes.values() if self.settings.source else self._survey.nodes
        usable = any(node.host.name == here.host.name for node in holders)
        model = self.settings.model_on((here if usable else first).host.name)
        if usable or not model.startswith(("/", "~")):
            return str(Path(model).expanduser())
        self._copy = TemporaryDirectory(prefix="rigserve-model-")
        copy_companions(first, model, Path(self._copy.name))
        return self._copy.name

    def _prepare_hosts(self, launch: Launch, claimed: Claim, config: dict[str, Any]) -> list[str | None]:
        """Check and tune the hosts. For each stage, return None if it is tuned, and otherwise the reason."""
        if launch.on_cpu:
            return ["it runs on the CPU"] * len(launch.plan.layout.stages)
        require_ready_hosts(launch, claimed.nodes, config, self.progress.phase)
        return tune_hosts(launch, claimed.nodes, config, self.settings.tune, self.progress.phase)

    def _find_nodes(self) -> list[Node]:
        self._survey = survey(self.settings).without(self._ruled_out)
        return self._survey.nodes_for(self.settings.layout, self.settings.replicas.max)

    def _claim_layout(self) -> Claim:
        context = serve.get_replica_context()
        names = (context.app_name, context.deployment)
        weights = self.settings.weights_hash if self.settings.keep_weights else None
        return claim(
            self.settings.layout,
            self._find_nodes,
            self.settings.drain_s,
            lambda reason: self.progress.phase(f"waiting for cards: {reason}"),
            Keeping(
                "/".join(names), weights, partial(is_replica_expected, *names), partial(is_replica_stopping, *names)
            ),
        )

    def _claim(self) -> Claim:
        """Claim cards for the configured layout, or for a new one if a card has died and `replan` is set."""
        try:
            claimed = self._claim_layout()
        except PlacementError:
            # Replan only for a dead card. A host that is still booting must not leave us on a worse layout.
            nodes = self._survey.nodes if self.settings.replan else []
            if not (any(node.barred for node in nodes) and (layout := replan(self.settings, nodes))):
                raise
            self._notes.append(f"Planned again without a card. {changes(self.settings.layout, layout)}")
            self.settings = self.settings.model_copy(update={"layout": layout})
            claimed = self._claim_layout()
        self._notes += [warning for warning in self._survey.warnings if warning not in self._notes]
        for note in self._notes:
            _log.warning(note)
        return claimed

    def _set_environment(self, here: Node, launch: Launch, claimed: Claim) -> None:
        """Set this process's environment. vLLM and huggingface_hub read it on import, so call this first."""
        os.environ.update(
            launch.engine_env(here.host.env),
            RAY_ADDRESS=ray.get_runtime_context().gcs_address,
            VLLM_HOST_IP=str(here.host.address),
            VLLM_ENGINE_READY_TIMEOUT_S=str(int(self.settings.start_deadline_s) + 60),
            VLLM_ENABLE_RESPONSES_API_STORE="0",  # That store never evicts, and any key could read it.
            VLLM_API_KEY="",  # The router checks keys, and passes none on.
        )
        if not launch.on_cpu and (uuids := cards_for_api(here, claimed, self._survey)):
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)

    def _load(self, launch: Launch, model: str, config: dict[str, Any], claimed: Claim) -> "VllmServer":
        with resolve_name(EARLY_START)(launch, claimed.group) as self._ranks:
            with without_gc():
                from rigserve.serve_apps.replica.vllm_server import VllmServer

            return VllmServer(self.settings, launch, model, config, claimed.group)

    def _release(self, keep: bool = False) -> None:
        if self.claim:
            self.claim.release(keep)
            self.claim = None

    async def _open_link(self, app: Any) -> None:
        activity = ActivityReporter(self.server, self._deployed)
        handlers: dict[str, Handler] = {
            link.REPORT: self._report,
            link.METRICS: lambda body: asyncio.to_thread(lambda: self.server.metrics().encode()),
            link.PROVENANCE: lambda body: asyncio.to_thread(self._provenance),
            link.ACTIVITY: lambda body: activity.report(self._link.open_calls.values(), body),
        }
        self._link = LinkServer(app, handlers, lambda: self.server.llm.errored)
        host = ray.util.get_node_ip_address()
        port = await self._link.listen(host)
        self._address = link.Address(self.name, self.settings.served_name, host, port, self._link.secret)

    async def address(self) -> link.Address:
        """Return the link's address. The router's `Pool` calls this method by name, through Serve."""
        return self._address

    def _report(self, queued: bytes) -> bytes:
        """Take this replica's share of the router's queue, and return a `ReplicaReport` as JSON."""
        assert self.claim
        self.queued = json.loads(queued)
        layout, load = self.settings.layout, self.server.load()
        report = link.ReplicaReport(
            can_generate=self._can_generate,
            draining=self.draining,
            max_seqs=layout.max_seqs,
            pool_tokens=self.server.pool_tokens,
            context=layout.context,
            requests=int(load.requests),
            kv_use=load.kv_use,
            stages=stages_of(self.claim),
            block_tokens=layout.page_tokens,
            traits=self.server.traits,
        )
        return json.dumps(report).encode()

    def _deployed(self) -> Deployed:
        assert self.claim
        network = Network(gbit_s=self.settings.network_gbit_s, rdma=self.settings.rdma)
        rig = Rig(hosts=tuple(node.host for node in self.claim.nodes.values()), network=network)
        return Deployed.of(self.claim.plan, rig, self.server.config, self.server.pool_tokens)

    def _provenance(self) -> bytes:
        """Return the deployed plan and each host's installed versions as JSON, for `rigserve validate`."""
        return json.dumps({"deployed": self._deployed().model_dump(mode="json"), "hosts": self._installed}).encode()

    @property
    def _can_generate(self) -> bool:
        return not (self.stuck or self.server.llm.errored)

    async def _drain(self) -> None:
        """Wait until the router has seen `draining` and the open calls have ended.

        Serve itself waits only for calls made through its handles. It kills this process after `drain_s`.
        """
        self.draining = True
        await asyncio.sleep(_DRAIN_POLL_S)
        while self._link.open_calls and self._can_generate:
            await asyncio.sleep(_DRAIN_POLL_S)
        self._link.close()

    async def check_health(self) -> None:
        """Require the engine to take a step. vLLM's plain check reads only an error flag, and misses a frozen rank.

        Serve replaces a replica only after three failed checks, so it calls this far more often than a step is due.
        """
        if self.claim and self.claim.lease and self.claim.lease.keeper_ended.done():
            self.stuck = True  # Ray could now grant the cards to another job, so this replica must not drain.
            self._writer.submit(self.supervision.record_failure, cause := "the process that held its cards has ended")
            raise RuntimeError(cause)
        if self._can_generate and time.monotonic() < self._next_probe_s:
            return
        try:
            await self.server.llm.check_health_generate(_REPROBE_S if self.stuck else PROBE_S)
        except Exception as error:
            self.stuck = True
            cause = "a rank or the engine died" if self.server.llm.errored else f"no step within {PROBE_S} s"
            self._writer.submit(self.supervision.record_failure, cause)
            # To unpickle vLLM's own error, Serve's controller would stand still while it imported vLLM.
            raise RuntimeError(cause) from error
        self.stuck, self._next_probe_s = False, time.monotonic() + _PROBE_EVERY_S
        self._writer.submit(self.supervision.record_health, self.server.load())

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Return the statistics that `autoscaling.policy` reads."""
        stats = {"demand": self.server.load().with_queue(self.queued).demand(self.settings.layout.max_seqs)}
        if fit := await asyncio.to_thread(self._possible.get):
            stats["replicas_that_fit"] = fit
        return stats

    def _count_possible(self) -> int | None:
        return replicas_possible(self.settings, self._ruled_out)

    def _record_stop(self) -> None:
        self.supervision.record_stop()
        self.progress.stopped()

    async def __del__(self) -> None:
        recorded = self._writer.submit(self._record_stop)  # This comes first, because Serve may kill a long drain.
        try:
            if hasattr(self, "_address"):
                await self._drain()
            if hasattr(self, "server"):
                await self.server.close()
        finally:
            # A record that outlives its cards would count as a crash.
            await asyncio.wait([asyncio.wrap_future(recorded)], timeout=_LAST_WRITE_S)
            self._release(keep=True)
