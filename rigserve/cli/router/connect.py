"""Define `rigserve connect`, which prints a client's settings for the running rig."""

import asyncio
import os
import sys
from typing import Annotated, Any

import typer

from rigserve.common.errors import UserError
from rigserve.common.files import parse_json
from rigserve.configs.clients import KEY_VARIABLE, WRITERS, Client, Connection
from rigserve.serve_apps.protocol.service import RouterSettings
from rigserve.serve_apps.router.requests.keys import KEYS_VARIABLE

_ANSWER_S = 30


def connect(
    client: Annotated[Client, typer.Argument(help="The program to set up.")],
    url: Annotated[str, typer.Option(help="The router, as the program will reach it.")] = "http://localhost:8000",
    model: Annotated[str | None, typer.Option(help="By default, the first model that the router lists.")] = None,
    api_key: Annotated[
        str | None, typer.Option(help=f"By default, {KEY_VARIABLE}, or the first of {KEYS_VARIABLE}.")
    ] = None,
) -> None:
    """Print a coding agent's or chat program's settings, with the rig's real context and time-outs."""
    key = api_key or os.getenv(KEY_VARIABLE) or os.getenv(KEYS_VARIABLE, "").strip(", ").partition(",")[0]
    settings = WRITERS[client](rig := asyncio.run(_ask(url, model, key)))
    print(settings.text)
    print(settings.advice + f" Set {KEY_VARIABLE} to your API key first." * rig.needs_key, file=sys.stderr)


async def _ask(url: str, model: str | None, key: str) -> Connection:
    from rigserve.validate.client.endpoint import Endpoint

    endpoint = Endpoint(url, key, _ANSWER_S)
    try:
        await endpoint.open(model)
        page = await endpoint.get_page("/status.json")
    finally:
        await endpoint.close()
    if not (endpoint.context and page):
        raise UserError(f"{endpoint.url} does not give the model's context and status; is it a rigserve router?")
    models = parse_json(page, "the router's status").get("models", ())
    queue: dict[str, Any] = next((each for each in models if each["name"] == endpoint.model), {})
    queue_timeout_s = queue.get("queue_timeout_s", RouterSettings().queue_timeout_s)
    return Connection(str(endpoint.root).rstrip("/"), endpoint.model, endpoint.context, queue_timeout_s, bool(key))
