"""Ctrl-C and SIGTERM as a request to stop after the step in hand."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from flashgpt.training.world import World

NOTICE = b"\nflashgpt: saving after this step; press Ctrl-C again to quit without\n"
ECHO_SECONDS = 1  # launchers pass on a signal that the terminal has already sent to the whole group


class StopRequest:
    def __init__(self, world: World) -> None:
        self.world = world
        self.agreed = 0  # the signal's number, once all ranks know of it
        self._received = 0
        self._time = 0.0

    def poll(self) -> bool:
        """Every rank calls this once a step, so that all stop after the same one, whichever got the signal."""
        self.agreed = self.world.largest(self._received)
        return bool(self.agreed)

    def handle(self, number: int, _: FrameType | None) -> None:
        if not self._received:
            self._received, self._time = number, time.monotonic()
            if self.world.is_leader:
                with suppress(OSError):  # the same Ctrl-C may have ended the other end of a pipe
                    os.write(2, NOTICE)  # `print` is not safe in a signal handler
        elif number == signal.SIGINT and time.monotonic() - self._time > ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def catch_signals(world: World) -> Iterator[StopRequest]:
    request = StopRequest(world)
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request.handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
