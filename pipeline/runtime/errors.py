"""The error that a user can fix."""


class UserError(Exception):
    """Its message is one line that names the cause and the way out."""
