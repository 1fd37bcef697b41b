"""SIGTERM, which warns that the machine is about to be taken away."""

import signal
from typing import Any, Self

EXIT_STATUS = 128 + signal.SIGTERM


class PreemptedError(Exception):
    """The run has to save and exit."""


class Preemption:
    """Within this context SIGTERM is only noted, so that the run can stop where it is whole.

    Args:
        notice: With several hosts, a path that all can see. A host that is warned creates it, so
            that the others, which do not wait for each other while they play, stop too.
    """

    def __init__(self, notice: Any = None) -> None:
        self._notice = notice

    def __enter__(self) -> Self:
        self._asked = False
        self._previous = signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._previous)

    def check(self) -> None:
        if self._asked and self._notice:
            self._notice.write_bytes(b"")
        if self._asked or (self._notice and self._notice.exists()):
            raise PreemptedError("SIGTERM")

    def _note(self, *_: object) -> None:
        self._asked = True
