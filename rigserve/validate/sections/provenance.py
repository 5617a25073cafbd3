"""What the server says that it is. Only listed fields are kept, so that no key or address can come along."""

import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from rigserve.common.errors import UserError
from rigserve.placement.cost.deployed import Deployed
from rigserve.placement.cost.pipeline import Pipeline
from rigserve.validate.client.endpoint import Endpoint
from rigserve.validate.results import HostRecord, Provenance
from rigserve.validate.sections.thermals import server_cards


class _Model(BaseModel):
    replicas: int
    hosts: list[HostRecord]
    deployed: dict[str, Any]


class _Ours(BaseModel):
    models: dict[str, _Model]


class _Version(BaseModel):
    version: str


def _aliased(value: Any, endpoint: Endpoint) -> Any:
    if isinstance(value, list):
        return [_aliased(item, endpoint) for item in value]
    if not isinstance(value, dict):
        return value
    key = "name" if "topology" in value else "host"
    alias = {key: endpoint.alias(host)} if isinstance(host := value.get(key), str) and host else {}
    return {name: _aliased(each, endpoint) for name, each in value.items()} | alias


async def describe(endpoint: Endpoint) -> tuple[Provenance, Pipeline | None]:
    found = Provenance(context=endpoint.context)
    if re.fullmatch(r"[\w -]{1,40}|llama\.cpp", owner := str(endpoint.card.get("owned_by") or "")):
        found.engine = endpoint.scrub(owner)
    try:
        ours = _Ours.model_validate_json(await endpoint.page("/provenance.json")).models[endpoint.model]
    except (ValidationError, KeyError):
        found.notes.append("The server does not offer its plan, checkpoint, cards or drivers.")
        try:
            version = _Version.model_validate_json(await endpoint.page("/version")).version
            found.engine = f"{found.engine or 'version'} {endpoint.scrub(version)}"
        except ValidationError:
            found.status = "not measured"
        return found, None

    pipeline = None
    try:
        offered = Deployed.model_validate(_aliased(ours.deployed, endpoint))
        deployed = Deployed.of(offered.plan, offered.rig, offered.config, offered.kv_pool_tokens)
        found.deployed = deployed.model_dump(mode="json")
        with suppress(UserError):
            pipeline = deployed.pipeline()
        if pipeline:
            found.predicted_pool_tokens = pipeline.pool_tokens(deployed.plan.layout.context)
        else:
            found.notes.append("The cost model does not cover these cards or this model, so nothing is predicted.")
    except ValidationError:
        found.notes.append("The server's plan is from a later release; upgrade rigserve here.")
    found.replicas, cards = ours.replicas, await server_cards(endpoint)
    for record in ours.hosts:
        host = endpoint.alias(record.host)
        caps = [cap for card in cards if card.host == host and (cap := card.readings.get("power_limit_watts"))]
        found.hosts.append(record.model_copy(update={"host": host, "power_caps_w": caps}))
    return found, pipeline
