"""Failures that the user can put right."""


class UserError(Exception):
    """Shown as one line without a traceback, so the message names the cause and, where it can, the fix."""
