"""The command line prints these errors as one message, with no traceback."""


class UserError(Exception):
    """The user can fix this failure. The message names the cause and any known fix. The exit status is 2."""


class PlacementError(UserError):
    """The available GPUs cannot hold a layout. The message names what is missing."""


class StartError(Exception):
    """Something did not start, and its logs say why. The exit status is 1."""
