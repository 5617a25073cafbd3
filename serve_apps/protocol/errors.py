"""An error for a client, before it has the shape of any API."""


class APIError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.retry_after_s = status, message, param, retry_after_s


def unavailable() -> APIError:
    return APIError(503, "No replica can generate; the model may be loading.", retry_after_s=30)
