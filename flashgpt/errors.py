"""Failures that the user can put right."""


class UserError(Exception):
    """Shown as one line without a traceback, so the message names the cause and, where it can, the fix."""


class Interrupted(UserError):
    """A signal stopped the run, which has saved its state."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def first_line(error: BaseException) -> str:
    """Of a library's message, whose other lines are for those who debug it."""
    return str(error).strip().partition("\n")[0]
