"""Declares the router's flags once, for `serve` and `configs`."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ValidationError
from typer import Option

from rigserve.cli.options import with_options
from rigserve.common.errors import UserError
from rigserve.common.invalid import InvalidValue
from rigserve.serve_apps.protocol.service import Effort, RoutedModel, RouterSettings

FILE_SETTINGS = ("key_file", "tls_cert", "tls_key")
"""These settings are paths on the head."""
Settings = TypeVar("Settings", bound=BaseModel)

_DEFAULT = RouterSettings()
_RESTART_HELP = "Hold streams and new requests this long while the last replica restarts. 0 ends them at once."
_METER_HELP = "Run this to read the draw in watts. Default: the cards' total."
_ORIGIN_HELP = "Let this site's pages call the API from a browser, such as https://chat.example.com. Repeatable."
_STORE_HELP = "Keep the Responses API's conversations on the head's disk, up to a size such as 2GB."
_ALIAS_HELP = "The model also answers to the names that match this, such as 'claude-*'. Repeatable."
_EFFORT_HELP = "The reasoning effort of a request that names none. By default, the chat template's."


def _parse(
    host: Annotated[str, Option(metavar="ADDRESS", help="The API's address. 0.0.0.0 means all.")] = _DEFAULT.host,
    key_file: Annotated[str | None, Option(metavar="FILE", help="Read API keys and their limits from FILE.")] = None,
    allow_no_keys: Annotated[bool, Option("--allow-no-keys", help="Listen beyond loopback without API keys.")] = False,
    separate_caches: Annotated[bool, Option("--separate-caches", help="Give each key its own prefix cache.")] = False,
    max_queued: Annotated[int, Option(help="Requests that may wait for a model. More get 429.")] = _DEFAULT.max_queued,
    restart_wait_s: Annotated[float, Option(help=_RESTART_HELP)] = _DEFAULT.restart_wait_s,
    heartbeat_s: Annotated[float, Option(help="Keep a silent stream alive this often.")] = _DEFAULT.heartbeat_s,
    power_limit_w: Annotated[float | None, Option(help="Admit less work near this power draw.")] = None,
    power_meter: Annotated[str | None, Option(metavar="COMMAND", help=_METER_HELP)] = None,
    tls_cert: Annotated[str | None, Option(metavar="FILE", help="Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[str | None, Option(metavar="FILE", help="The certificate's private key.")] = None,
    allow_origin: Annotated[list[str] | None, Option(metavar="ORIGIN", help=_ORIGIN_HELP)] = None,
    store_responses: Annotated[str | None, Option(metavar="SIZE", help=_STORE_HELP)] = None,
) -> RouterSettings:
    return _checked(RouterSettings, locals() | {"allow_origin": allow_origin or ()})


def _parse_model(
    alias: Annotated[list[str] | None, Option(metavar="PATTERN", help=_ALIAS_HELP)] = None,
    reasoning_effort: Annotated[Effort | None, Option(help=_EFFORT_HELP)] = None,
) -> dict[str, Any]:
    given = {"aliases": tuple(alias or ()), "reasoning_effort": reasoning_effort}
    _checked(RoutedModel, given | {"served_name": "any"})
    return given


def _checked(kind: type[Settings], values: dict[str, Any]) -> Settings:
    try:
        return kind.model_validate(values)
    except ValidationError as invalid:
        value = InvalidValue(invalid)
        raise UserError(f"{value.flag.replace('aliases', 'alias')}: {value.problem}") from None


with_router_options = with_options("router", _parse)
with_model_options = with_options("routing", _parse_model)
