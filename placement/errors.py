"""Failures that the user can mend. The command line prints these as one message and exits with status 2."""


class UserError(Exception):
    """The message names the cause and, where one is known, the fix."""


class PlacementError(UserError):
    """The cards on offer cannot hold a layout. The message names what is missing."""
