"""Declares the router's flags once, for `serve` and `configs`."""

from typing import Annotated

from pydantic import ValidationError
from typer import Option

from rigserve.cli.options import with_options
from rigserve.common.errors import UserError
from rigserve.common.invalid import InvalidValue
from rigserve.serve_apps.protocol.service import RouterSettings

_DEFAULT = RouterSettings()
_METER_HELP = "Run this to read the draw in watts. Default: the cards' total."


def _parse(
    host: Annotated[str, Option(metavar="ADDRESS", help="The API's address. 0.0.0.0 means all.")] = _DEFAULT.host,
    key_file: Annotated[str | None, Option(metavar="FILE", help="Read API keys and their limits from FILE.")] = None,
    allow_no_keys: Annotated[bool, Option("--allow-no-keys", help="Listen beyond loopback without API keys.")] = False,
    separate_caches: Annotated[bool, Option("--separate-caches", help="Give each key its own prefix cache.")] = False,
    max_queued: Annotated[int, Option(help="Requests that may wait for a model. More get 429.")] = _DEFAULT.max_queued,
    heartbeat_s: Annotated[float, Option(help="Keep a silent stream alive this often.")] = _DEFAULT.heartbeat_s,
    power_limit_w: Annotated[float | None, Option(help="Admit less work near this power draw.")] = None,
    power_meter: Annotated[str | None, Option(metavar="COMMAND", help=_METER_HELP)] = None,
) -> RouterSettings:
    try:
        return RouterSettings.model_validate(locals())
    except ValidationError as invalid:
        value = InvalidValue(invalid)
        raise UserError(f"{value.flag}: {value.problem}") from None


with_router_options = with_options("router", _parse)
