"""The check that stands before every command that needs more than the base install."""

from importlib.util import find_spec

from placement.errors import UserError


def require_serve_extra() -> None:
    if missing := [name for name in ("ray", "torch", "vllm") if find_spec(name) is None]:
        raise UserError(f"this command needs {', '.join(missing)}; install rigserve with its `serve` extra")
