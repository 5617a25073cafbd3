"""Builds vLLM's engine and its HTTP app as `vllm serve` does, but without a socket.

vLLM reads its environment on import, so import this module only once that is set.
"""

import argparse
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Any, NoReturn

from prometheus_client import generate_latest
from ray.util.placement_group import PlacementGroup
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.api_server.entry import init_parser_plugin
from vllm.entrypoints.launchers.app import build_app
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.prometheus import get_prometheus_registry

from rigserve.common.errors import UserError
from rigserve.placement.launch.passed_args import require_planned_ranks
from rigserve.placement.launch.settings import EXECUTOR_CLASS, Launch, unquantised_cache_type
from rigserve.serve_apps.protocol.service import Model
from rigserve.serve_apps.replica.api.handlers import word_invalid_bodies
from rigserve.serve_apps.replica.api.private_logs import keep_prompts_out_of_logs
from rigserve.serve_apps.replica.api.traits import map_efforts, traits_of
from rigserve.serve_apps.replica.autoscaling import ReplicaLoad
from rigserve.serve_apps.replica.checks.app_grammars import leave_grammars_unparsed
from rigserve.serve_apps.replica.checks.sandbox import Sandbox
from rigserve.serve_apps.replica.metered_llm import MeteredLLM
from rigserve.serve_apps.replica.pipeline_metrics import PipelineCollector
from rigserve.serve_apps.replica.prefixes import has_mixed_caches


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"vLLM refuses its arguments: {message}")


class _LatestStats(StatLoggerBase):
    """Keeps the latest queue length and KV cache use that vLLM's scheduler has reported."""

    def __init__(self) -> None:
        self.waiting, self.kv_use = 0, 0.0

    def record(self, scheduler_stats: Any, *args: Any, **kwargs: Any) -> None:
        if scheduler_stats is not None:
            self.waiting, self.kv_use = scheduler_stats.num_waiting_reqs, scheduler_stats.kv_cache_usage

    def log_engine_initialized(self) -> None:
        """Do nothing. vLLM's base class requires this method."""


def parse_args(settings: Model, launch: Launch, model: str, config: dict[str, Any]) -> argparse.Namespace:
    """Parse the plan's flags and then the user's with vLLM's parser. Raises `UserError` for a bad one."""
    ours = [f"--model={model}", *launch.vllm_args(config)]
    parser = make_arg_parser(_Parser())
    args: argparse.Namespace = parser.parse_args([*ours, *settings.vllm_args])
    require_planned_ranks(vars(parser.parse_args(ours)), vars(args))
    if args.model_tag:
        raise UserError(f"vLLM refuses its arguments: {args.model_tag!r} belongs to no flag")
    if args.api_key:
        raise UserError("the router checks keys, so vLLM takes no --api-key; use RIGSERVE_API_KEYS or a key file")
    # Set after parsing, where vLLM would read a name that holds a dot or an underscore as part of the flag.
    args.served_model_name, args.additional_config = [settings.served_name], launch.additional_config()
    return args


def engine_config(args: argparse.Namespace, launch: Launch) -> Any:
    engine_args = AsyncEngineArgs.from_cli_args(args)
    if launch.plan.layout.stages[0].kv_cache == "bf16":
        # The flag names the checkpoint's type. `--dtype`, or a card without BF16, gives the model another.
        engine_args.kv_cache_dtype = unquantised_cache_type(engine_args.create_model_config().dtype)
    return engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)


class VllmServer:
    def __init__(
        self, settings: Model, launch: Launch, model: str, model_config: dict[str, Any], group: PlacementGroup
    ) -> None:
        """Start the engine, and block until the ranks have loaded."""
        self.config, self.args = model_config, parse_args(settings, launch, model, model_config)
        try:
            validate_parsed_serve_args(self.args)
            init_parser_plugin(self.args)
            config = engine_config(self.args, launch)
        except (ValueError, TypeError) as error:
            raise UserError(f"vLLM refuses its settings: {error}") from error
        leave_grammars_unparsed()
        self.sandbox = Sandbox(config)
        if not launch.on_cpu:  # There it would compete with the ranks for cores, so it waits for its first trial.
            self.sandbox.start()
        config.parallel_config.placement_group = group  # By itself, vLLM finds only a group that it runs in.
        self._stats, self._lifespan = _LatestStats(), AsyncExitStack()
        self.llm = MeteredLLM(
            self.sandbox,
            config,
            resolve_obj_by_qualname(EXECUTOR_CLASS),
            log_stats=not self.args.disable_log_stats,
            log_requests=self.args.enable_log_requests,
            stat_loggers=[lambda *args: self._stats],
        )
        self.stages = PipelineCollector(launch)
        get_prometheus_registry().register(self.stages)
        self._lifespan.callback(self.stages.forget)

    async def open(self) -> None:
        """Build and start vLLM's HTTP app."""
        tasks = await self.llm.get_supported_tasks()
        self._app = app = build_app(self.args, tasks, self.llm.model_config)
        await init_app_state(self.llm, app.state, self.args, tasks)
        app.state.server = SimpleNamespace(should_exit=False)  # vLLM's error handler expects uvicorn here.
        word_invalid_bodies(app)
        await map_efforts(app.state.online_renderer)
        self.traits = traits_of(self.llm.vllm_config, app.state)
        keep_prompts_out_of_logs()
        await self._lifespan.enter_async_context(app.router.lifespan_context(app))

    async def app(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        """Check the body, which must arrive as one ASGI message, and then pass the call to vLLM's app."""
        unread = [await receive()]
        await self.sandbox.check_body(scope["path"], unread[0]["body"])

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)

    async def kernels_by_stage(self) -> list[dict[str, Any]]:
        """Return the kernels of each stage's first rank. Call this before serving, because it drains the pipeline."""
        return list(await self.llm.collective_rpc("describe_kernels"))[:: self.args.tensor_parallel_size]

    async def kept_stages(self) -> list[int]:
        """Return the stages whose ranks all found their weights on the cards. Call this before serving."""
        took, tp = await self.llm.collective_rpc("took_kept_weights"), self.args.tensor_parallel_size
        return [stage for stage in range(len(took) // tp) if all(took[stage * tp : (stage + 1) * tp])]

    async def close(self) -> None:
        await self._lifespan.aclose()
        self.sandbox.close()
        self.llm.shutdown()

    @property
    def pool_tokens(self) -> int:
        """Return how many tokens the KV cache holds."""
        cache, ranks = self.llm.vllm_config.cache_config, self.args.decode_context_parallel_size
        if has_mixed_caches(self.llm.model_config):
            return int(cache.kv_cache_size_tokens)
        return int((cache.num_gpu_blocks - 1) * cache.block_size * ranks)  # vLLM keeps one page back.

    def load(self) -> ReplicaLoad:
        # The scheduler reports only when it steps, so its figures are stale once the last request has ended.
        requests = self.llm.output_processor.get_num_unfinished_requests()
        return ReplicaLoad(requests, min(self._stats.waiting, requests), self._stats.kv_use if requests else 0)

    @staticmethod
    def metrics() -> str:
        return generate_latest(get_prometheus_registry()).decode()
