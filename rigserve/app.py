"""Provides `build`, which a Serve config names as its `import_path`."""

from typing import Any

from rigserve.serve_apps.protocol.service import Service

__all__ = ["build"]


def build(args: dict[str, Any]) -> Any:
    """Return the Serve application for a config's `args`."""
    from rigserve.serve_apps.application import application

    return application(Service.model_validate(args))
