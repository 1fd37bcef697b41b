"""SIGTERM, which warns that the machine is about to be taken away."""

import signal
from typing import Self

EXIT_STATUS = 128 + signal.SIGTERM


class PreemptedError(Exception):
    """The run has to save and exit."""


class Preemption:
    """Within this context SIGTERM is only noted, so that the run can stop where it is whole."""

    def __enter__(self) -> Self:
        self._asked = False
        self._previous = signal.signal(signal.SIGTERM, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._previous)

    def check(self) -> None:
        if self._asked:
            raise PreemptedError("SIGTERM")

    def _note(self, *_: object) -> None:
        self._asked = True
