"""Turns Ctrl-C and SIGTERM into an exception, so that the files being written are cleared away."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    """Remembers the signal, since a library or a model's code may swallow the exception or wrap it."""

    def __init__(self) -> None:
        self._received: signal.Signals | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        for stop in (signal.SIGINT, signal.SIGTERM):
            # A shell has its background jobs ignore Ctrl-C.
            if threading.current_thread() is threading.main_thread() and (
                signal.getsignal(stop) is not signal.SIG_IGN
            ):
                self._previous[stop] = signal.signal(stop, self._receive)
        return self

    def __exit__(self, *failure: object) -> None:
        for stop, handler in self._previous.items():
            signal.signal(stop, handler)

    def _receive(self, number: int, frame: object) -> None:
        self._received = signal.Signals(number)
        raise KeyboardInterrupt

    def raise_again(self) -> None:
        if self._received:
            raise KeyboardInterrupt

    def behind(self, error: BaseException) -> signal.Signals | None:
        """The signal that led to the error, if one did."""
        # Ray puts in a handler of its own, which exits with the signal's number.
        if isinstance(error, SystemExit) and error.code == signal.SIGTERM:
            return signal.SIGTERM
        return self._received or (signal.SIGINT if isinstance(error, KeyboardInterrupt) else None)
