"""Defines the error that a client receives."""


class APIError(Exception):
    """An HTTP status and a message, which the router formats for the API that the client called."""

    def __init__(self, status: int, message: str, param: str | None = None, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.retry_after_s = status, message, param, retry_after_s


def unavailable() -> APIError:
    """Return the 503 for a model that has no ready replica."""
    return APIError(503, "No replica can generate; the model may be loading.", retry_after_s=30)
