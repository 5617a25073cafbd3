"""What a Serve config's `import_path` names."""

from typing import Any

from rigserve.serve_apps.protocol.service import Service

__all__ = ["build"]


def build(args: dict[str, Any]) -> Any:
    """The Serve application for a config's `args`."""
    from rigserve.serve_apps.application import application

    return application(Service.model_validate(args))
