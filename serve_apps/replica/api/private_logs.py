"""Keeps clients' text out of the replica's log, and puts each request's id in it."""

import logging
import traceback

from rigserve.serve_apps.replica.meter import METER

_READ_REQUESTS = ("vllm.entrypoints", "vllm.renderers", "vllm.parser", "vllm.tool_parsers", "vllm.reasoning")


def without_values(error: BaseException) -> str:
    """Return an exception's type and traceback without its message, which may quote a prompt."""
    return f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}"


def _redact(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING and record.name.startswith(_READ_REQUESTS):
        error = record.exc_info and record.exc_info[1]
        # A message with no arguments may have had its values put in already.
        text = record.msg if record.args else f"This came from {record.funcName}, at the line given."
        record.msg = f"{text}\n{without_values(error)}" if error else text
        record.args, record.exc_info = (), None
    if (meter := METER.get(None)) and meter.request_id:
        record.msg = f"{meter.request_id}: {record.msg}"
    return True


def keep_prompts_out_of_logs() -> None:
    """Drop the arguments of vLLM's warnings and errors about requests. What an owner asks it to log is untouched."""
    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(_redact)
