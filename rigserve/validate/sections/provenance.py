"""Record what the server says about itself. Only known fields are kept, so that no key or address is stored."""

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


class _ServedModel(BaseModel):
    replicas: int
    hosts: list[HostRecord]
    deployed: dict[str, Any]


class _ProvenancePage(BaseModel):
    models: dict[str, _ServedModel]


class _Version(BaseModel):
    version: str


def _aliased(value: Any, endpoint: Endpoint) -> Any:
    """Return the JSON `value` with every host name replaced by its alias."""
    if isinstance(value, list):
        return [_aliased(item, endpoint) for item in value]
    if not isinstance(value, dict):
        return value
    key = "name" if "topology" in value else "host"
    alias = {key: endpoint.alias(host)} if isinstance(host := value.get(key), str) and host else {}
    return {name: _aliased(each, endpoint) for name, each in value.items()} | alias


async def describe(endpoint: Endpoint) -> tuple[Provenance, Pipeline | None]:
    """Return the provenance section, and the cost model of the server's pipeline if its speed can be predicted."""
    result = Provenance(context=endpoint.context)
    if re.fullmatch(r"[\w -]{1,40}|llama\.cpp", owner := str(endpoint.model_card.get("owned_by") or "")):
        result.engine = endpoint.scrub(owner)
    try:
        served = _ProvenancePage.model_validate_json(await endpoint.get_page("/provenance.json")).models[endpoint.model]
    except (ValidationError, KeyError):
        result.notes.append("The server does not offer its plan, checkpoint, cards or drivers.")
        try:
            version = _Version.model_validate_json(await endpoint.get_page("/version")).version
            result.engine = f"{result.engine or 'version'} {endpoint.scrub(version)}"
        except ValidationError:
            result.status = "not measured"
        return result, None

    pipeline = None
    try:
        offered = Deployed.model_validate(_aliased(served.deployed, endpoint))
        deployed = Deployed.of(offered.plan, offered.rig, offered.config, offered.kv_pool_tokens)
        result.deployed = deployed.model_dump(mode="json")
        with suppress(UserError):
            pipeline = deployed.pipeline()
        if pipeline:
            result.predicted_pool_tokens = pipeline.pool_tokens(deployed.plan.layout.context)
        else:
            result.notes.append("The cost model does not cover these cards or this model, so nothing is predicted.")
    except ValidationError:
        result.notes.append("The server's plan is from a later release; upgrade rigserve here.")
    result.replicas, cards = served.replicas, await server_cards(endpoint)
    for record in served.hosts:
        host = endpoint.alias(record.host)
        caps = [cap for card in cards if card.host == host and (cap := card.readings.get("power_limit_watts"))]
        result.hosts.append(record.model_copy(update={"host": host, "power_caps_w": caps}))
    return result, pipeline
