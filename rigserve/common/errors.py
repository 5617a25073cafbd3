"""The command line prints these errors as one message, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The user can fix this failure. The message names the cause and any known fix. The exit status is 2."""


class PlacementError(UserError):
    """The available GPUs cannot hold a layout. The message names what is missing."""


class UnknownModelError(UserError):
    """The planner cannot predict this model. vLLM may still serve it under a layout that was made earlier."""


class HostError(UserError):
    """Some hosts cannot run their stages, and other hosts might. `reasons` has a sentence for each, by host name."""

    def __init__(self, reasons: dict[str, str], *advice: str) -> None:
        super().__init__(" ".join([*reasons.values(), *advice]))
        self.reasons = reasons


class StartError(Exception):
    """Something did not start, and its logs say why. The exit status is 1."""


@contextmanager
def file_errors(verb: str, path: object = None) -> Iterator[None]:
    """Turn an OSError in the block into a UserError such as "cannot read `path`: Permission denied".

    Without `path`, the message names the file that the error names.
    """
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {verb} {path or error.filename}: {error.strerror or error}") from None
