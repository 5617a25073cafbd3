"""Builds the router and an engine deployment for each model, with time-outs that suit slow loads and long streams."""

from typing import Any

from ray import serve

from rigserve.cluster.host.node import HOST_RESOURCE
from rigserve.serve_apps.protocol.service import Replicas, RoutedModel, Service
from rigserve.serve_apps.replica.engine import PROBE_S, Engine
from rigserve.serve_apps.router.deployment import Router
from rigserve.serve_apps.versions import with_version

_HEAD_RESOURCE = "node:__internal_head__"  # The router runs on the head, whose address clients know.
_LONGEST_AVERAGE_S = 30.0
_HEALTH_CHECK_S = 0.5


def _scaling(replicas: Replicas) -> dict[str, Any]:
    """Return Serve's options for a fixed number of replicas, or for autoscaling within a range."""
    if replicas.min == replicas.max:
        return {"num_replicas": replicas.min}
    window_s = min(max(replicas.upscale_delay_s, 2), _LONGEST_AVERAGE_S)
    config = {
        "min_replicas": replicas.min,
        "max_replicas": replicas.max,
        "upscale_delay_s": replicas.upscale_delay_s,
        "downscale_delay_s": replicas.downscale_delay_s,
        "look_back_period_s": window_s,
        "metrics_interval_s": window_s / 2,
        "policy": {"policy_function": "rigserve.serve_apps.replica.autoscaling:policy"},
    }
    return {"autoscaling_config": config}


def application(service: Service, engine_class: type[Engine] = Engine) -> serve.Application:
    """Bind the deployments, which are named `Router`, `Engine`, `Engine2` and so on.

    A later config restarts only the engines whose own settings it changes. The router takes its new ones as it runs.
    """
    engines, routed = [], {}
    for number, model in enumerate(service.models, 1):
        engine = serve.deployment(
            engine_class,
            name="Engine" if number == 1 else f"Engine{number}",
            ray_actor_options={"num_cpus": 0, "resources": {HOST_RESOURCE: 0.001}},
            logging_config={"enable_access_log": False},  # The router asks for its address every second.
            health_check_period_s=_HEALTH_CHECK_S,
            health_check_timeout_s=PROBE_S + 10,
            graceful_shutdown_wait_loop_s=_HEALTH_CHECK_S,
            graceful_shutdown_timeout_s=model.drain_s,
            **_scaling(model.replicas),
        )
        engines.append(with_version(engine, model.engine_hash).bind(model))
        routed[engine.name] = model.model_dump(mode="json", include=set(RoutedModel.model_fields))
    router = serve.deployment(
        Router,
        ray_actor_options={"num_cpus": 0, "resources": {_HEAD_RESOURCE: 0.001}},
        graceful_shutdown_timeout_s=max(model.drain_s for model in service.models),
        user_config={"router": service.router.model_dump(mode="json"), "models": routed},
    )
    return with_version(router, "router").bind(*engines)
