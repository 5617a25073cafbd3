"""Failures that the command line prints as one message, with no traceback."""


class UserError(Exception):
    """The user can mend it, and the message names the cause and any known fix. The exit status is 2."""


class PlacementError(UserError):
    """The cards on offer cannot hold a layout. The message names what is missing."""


class StartError(Exception):
    """Something did not start, and its logs say why. The exit status is 1."""
