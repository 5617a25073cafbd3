"""Turn a pydantic ValidationError into a message for the user."""

from pydantic import ValidationError

_EXPECTED = {"model_type": "keys and values", "dict_type": "keys and values", "tuple_type": "a list"}


class InvalidValue:
    """Describe the first error that pydantic found, as in `hosts[0].gpus: should be ..., but is ...`."""

    def __init__(self, invalid: ValidationError) -> None:
        self._error = invalid.errors()[0]
        self.path = self._error["loc"]
        self.missing = self._error["type"] == "missing"
        self.cause = self._error["ctx"]["error"] if self._error["type"] == "value_error" else None
        """This is the exception that one of our own validators raised, or None for pydantic's own checks."""

    @property
    def key(self) -> str:
        """Return the path to the value, such as `hosts[0].gpus`."""
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part[:60]}" for part in self.path).lstrip(".")

    @property
    def flag(self) -> str:
        """Return the command-line flag that sets the value."""
        return "--" + str(self.path[0]).replace("_", "-")

    @property
    def problem(self) -> str:
        """Say what is wrong with the value, without naming its key."""
        if self.missing:
            return "this key is required"
        if self.cause:
            return str(self.cause)
        expected = _EXPECTED.get(self._error["type"])
        rule = f"should be {expected}" if expected else self._error["msg"].removeprefix("Input ")
        return f"{rule}, but is {repr(self._error['input'])[:60]}"

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}" if self.path else self.problem
