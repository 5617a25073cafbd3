"""Replaces the handler with which vLLM's app answers an invalid body. That one lists every fault, with its value."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from rigserve.serve_apps.replica.api.refusals import invalid_field


async def _refuse(request: object, invalid: RequestValidationError) -> JSONResponse:
    error = invalid_field(invalid.errors(), invalid.body)
    return JSONResponse({"error": {"message": error.message, "param": error.param}}, error.status)


def word_invalid_bodies(app: Any) -> None:
    """vLLM has already built the app's layers, and one of them has its own copy of the handlers."""
    layer = app.middleware_stack or app
    while layer and not hasattr(layer, "add_exception_handler"):
        layer = getattr(layer, "app", None)
    if layer:  # An owner's middleware may hide the layers below it.
        layer.add_exception_handler(RequestValidationError, _refuse)
