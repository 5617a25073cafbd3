"""Defines the router's command-line options, which `serve` and `configs` share."""

from typing import Annotated

import typer
from pydantic import ValidationError

from rigserve.common.errors import UserError
from rigserve.common.invalid import InvalidValue
from rigserve.serve_apps.protocol.service import RouterSettings

DEFAULTS = RouterSettings()

Host = Annotated[str, typer.Option("--host", metavar="ADDRESS", help="The API's address. 0.0.0.0 means all of them.")]
KeyFile = Annotated[str | None, typer.Option(metavar="FILE", help="Read API keys and their limits from this file.")]
AllowNoKeys = Annotated[bool, typer.Option("--allow-no-keys", help="Listen beyond loopback without API keys.")]
SeparateCaches = Annotated[bool, typer.Option("--separate-caches", help="Give each API key its own prefix cache.")]
MaxQueued = Annotated[int, typer.Option(help="How many requests may wait for each model. Any more get 429.")]
Heartbeat = Annotated[float, typer.Option("--heartbeat-s", help="Keep a silent stream alive this often.")]
PowerLimit = Annotated[float | None, typer.Option("--power-limit-w", help="Admit less work near this power draw.")]
PowerMeter = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Run this to read the draw in watts. Default: the cards' total.")
]


def router_settings(**options: object) -> RouterSettings:
    """Validate the options, and raise a `UserError` that names the flag of a bad one."""
    try:
        return RouterSettings.model_validate(options)
    except ValidationError as invalid:
        value = InvalidValue(invalid)
        raise UserError(f"{value.flag}: {value.problem}") from None
