"""Exceptions that every layer may raise."""


class InputError(ValueError):
    """A file, table or option that cannot be used. The message names the cause and the fix."""
