"""The router's options, which `serve` and `configs` share."""

from typing import Annotated

import typer
from pydantic import ValidationError

from rigserve.common.errors import UserError
from rigserve.common.invalid import InvalidValue
from rigserve.serve_apps.protocol.service import RouterSettings

DEFAULTS = RouterSettings()

Host = Annotated[str, typer.Option("--host", metavar="ADDRESS", help="Where the API listens. 0.0.0.0 is everywhere.")]
KeyFile = Annotated[str | None, typer.Option(metavar="FILE", help="Keys, with their names, priorities and limits.")]
AllowNoKeys = Annotated[bool, typer.Option("--allow-no-keys", help="Listen beyond loopback even with no keys.")]
SeparateCaches = Annotated[bool, typer.Option("--separate-caches", help="Keep each key's prefix cache apart.")]
MaxQueued = Annotated[int, typer.Option(help="Requests that may wait. Any more get 429.")]
Heartbeat = Annotated[float, typer.Option("--heartbeat-s", help="The longest silence in a stream.")]
PowerLimit = Annotated[float | None, typer.Option("--power-limit-w", help="Admit less work as the draw nears this.")]
PowerMeter = Annotated[
    str | None, typer.Option(metavar="COMMAND", help="Prints the draw in watts. By default, the cards' total counts.")
]


def router_settings(**options: object) -> RouterSettings:
    try:
        return RouterSettings.model_validate(options)
    except ValidationError as invalid:
        value = InvalidValue(invalid)
        raise UserError(f"{value.flag}: {value.problem}") from None
