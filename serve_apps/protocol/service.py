"""Defines the `args` of a Serve config. Users store these, so a field may be added with a default but never renamed."""

import hashlib
import re
import shlex
from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Literal, Self

from pydantic import ByteSize, Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from rigserve.common.errors import UserError
from rigserve.placement.launch.passed_args import check_stored_args
from rigserve.placement.models.identity import Identity
from rigserve.placement.options import Goal
from rigserve.placement.plan import Frozen, Layout
from rigserve.placement.replanner import Choice

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MAX_NAME_CHARACTERS = 256
"""No longer name matches an alias."""

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.\-]*://[a-z0-9_.\-:\[\]]+")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class Replicas(Frozen):
    min: PositiveInt = 1
    max: PositiveInt = 1
    """The autoscaler also stops at the number of replicas that the hardware can hold."""
    # A load takes many minutes, so a replica is added only for lasting demand, and then kept through lulls.
    upscale_delay_s: float = Field(120, ge=0)
    downscale_delay_s: float = Field(1800, ge=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host.removeprefix("::ffff:")).is_loopback
    return host == "localhost"


class RouterSettings(Frozen):
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=1, le=65535)
    key_file: str | None = Field(None, min_length=1)
    """This is a path on the head node."""
    allow_no_keys: bool = False
    separate_caches: bool = False
    max_queued: int = Field(256, ge=1, le=4096)
    """Each model's queue holds this many requests."""
    queue_timeout_s: PositiveFloat = 1800
    restart_wait_s: float = Field(2700, ge=0, le=86_400)
    """Requests wait this long for a model that has lost its last replica. Published loads take up to 38 minutes."""
    heartbeat_s: float = Field(10, ge=0.1, le=15)
    power_limit_w: float | None = Field(None, ge=1, le=1e6)
    power_meter: str | None = None
    """This command prints the draw in watts on the head node. Without one, the limit applies to the cards' total."""
    tls_cert: str | None = Field(None, min_length=1)
    tls_key: str | None = Field(None, min_length=1, validate_default=True)
    """These are PEM files on the head node."""
    allow_origin: tuple[str, ...] = Field((), max_length=100)
    store_responses: ByteSize | None = None
    """Stored responses may take this much disk. Without it, no prompt is written to disk."""

    @field_validator("tls_key")
    @classmethod
    def _comes_with_its_certificate(cls, key: str | None, info: ValidationInfo) -> str | None:
        if bool(key) != bool(info.data.get("tls_cert")):
            raise ValueError("give a certificate and its key, or neither")
        return key

    @field_validator("allow_origin")
    @classmethod
    def _as_browsers_send_them(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        origins = tuple(_DEFAULT_PORT.sub(r"\1\2", each.strip().rstrip("/").lower()) for each in given)
        if wrong := [origin for origin in origins if not _ORIGIN.fullmatch(origin)]:
            raise ValueError(f"give a scheme and a host, as in https://chat.example.com, not {wrong[0][:100]!r}")
        return origins

    @field_validator("store_responses")
    @classmethod
    def _holds_something(cls, size: ByteSize | None) -> ByteSize | None:
        if size is not None and size < 10**6:
            raise ValueError("give at least 1MB, with its unit")
        return size

    @field_validator("power_meter")
    @classmethod
    def _is_a_command(cls, command: str | None, info: ValidationInfo) -> str | None:
        if command is not None and not (shlex.split(command) and info.data.get("power_limit_w")):
            raise ValueError("give a command, and a power limit with it")
        return command

    def url_at(self, host: str) -> str:
        return f"{'https' if self.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{self.port}"

    def require_keys(self, has_keys: bool) -> None:
        """Raise `UserError` if the router would listen beyond loopback without keys, unless `allow_no_keys` is set."""
        if "*" in self.allow_origin and not (has_keys or self.allow_no_keys):
            raise UserError("with the origin *, any web page could use the model; give --key-file, or --allow-no-keys")
        if not (has_keys or self.allow_no_keys or is_loopback(self.host)):
            raise UserError(
                f"anyone who reaches {self.host} could use the model; give --key-file, or else --allow-no-keys "
                "(in a Serve config, `key_file` or `allow_no_keys` under `router`)"
            )


class RoutedModel(Frozen):
    """Holds the settings of one model that the router acts on."""

    served_name: str = Field(min_length=1)
    aliases: tuple[Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARACTERS)], ...] = Field((), max_length=100)
    """The model also answers to the names that match these shell-style patterns."""
    reasoning_effort: Effort | None = None
    """A request that names no effort gets this one."""


class Model(RoutedModel):
    """Holds the settings of one model's engine deployment."""

    model: str = Field(min_length=1)
    """Every host that `model_paths` does not name loads this folder or Hugging Face id."""
    model_paths: dict[str, str] = Field(default_factory=dict)
    source: str | None = Field(None, pattern=r"^\w[\w.-]*/\w[\w.-]*@[0-9a-f]{40}$")
    """A host that lacks its shards fetches them from this Hugging Face id and commit."""
    checkpoint: Identity | None = None
    """The plan was made for this checkpoint, and a host that holds another is refused."""
    wait_for_hosts: tuple[str, ...] = ()
    """A replica that lacks cards waits for these hosts to join, as they do only once `ray up` has installed them."""
    layout: Layout
    rdma: bool = False
    network_gbit_s: float = Field(10, ge=0.01, le=1e5)
    """Replanning and the predictions in a validation report use this. It does not configure the network."""
    vllm_args: tuple[str, ...] = ()
    replicas: Replicas = Replicas()
    start_deadline_s: PositiveFloat = 7200
    """This limits the time from tuned cards to a working API. The slowest published load took 77 minutes, on NFS."""
    connect_deadline_s: PositiveFloat = 120
    """The ranks get this long to connect, and as long to check their links. A broken peer path hangs in either."""
    tune: bool = True
    """If true, a host that has not tuned its kernels does so. An existing tuning is used either way."""
    keep_weights: bool = True
    """If true, the weights stay on the cards when a replica ends, for the one that replaces it."""
    drain_s: PositiveFloat = 900
    """A stopping replica has this long to finish its requests."""
    replan: bool = False
    """If true, a replica may take another layout when a card has died."""
    chosen: tuple[Choice, ...] = ()
    """The owner gave these options. Replanning keeps their values, which are in the layout, before the others."""
    optimize: Goal | None = None
    """Replanning optimises for this."""

    @field_validator("vllm_args")
    @classmethod
    def _leave_the_plan_alone(cls, args: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        try:
            if layout := info.data.get("layout"):
                check_stored_args(args, layout)
        except UserError as error:
            raise ValueError(str(error)) from None
        return args

    @model_validator(mode="after")
    def _fetched_into_folders(self) -> Self:
        if self.source and not all(path.startswith(("/", "~")) for path in (self.model, *self.model_paths.values())):
            raise ValueError("with a `source`, `model` and `model_paths` must be folders that start with / or ~")
        return self

    def model_on(self, host: str) -> str:
        return self.model_paths.get(host, self.model)

    @property
    def engine_hash(self) -> str:
        """Return a hash of the settings that a running replica cannot change."""
        fixed = self.model_dump_json(exclude={"aliases", "reasoning_effort", "replicas"})
        return hashlib.sha256(fixed.encode()).hexdigest()

    @property
    def weights_hash(self) -> str:
        """Return a hash of the settings that a replica must share with an earlier one to take over its cards."""
        given = self.model_dump_json(include={"model", "model_paths", "source", "checkpoint", "vllm_args"})
        return hashlib.sha256((given + self.layout.weight_settings).encode()).hexdigest()


class Service(Model):
    """Holds the first model's settings, the router's settings and any further models."""

    version: int = Field(1, ge=1, le=1)
    router: RouterSettings = RouterSettings()
    more_models: tuple[Model, ...] = ()

    @property
    def models(self) -> tuple[Model, ...]:
        return Model(**{name: getattr(self, name) for name in Model.model_fields}), *self.more_models

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [model.served_name for model in self.models]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"two models have the served_name {min(repeated)!r}")
        return self
