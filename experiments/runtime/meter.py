"""Time per phase, and the number of compilations."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Self

import jax

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"  # Also when it came from the cache.
_CACHE_HIT_EVENT = "/jax/compilation_cache/cache_retrieval_time_sec"


class Meter:
    """Use it as a context, time phases with `phase`, and `read` it once an iteration."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._compiles = 0

    def __enter__(self) -> Self:
        jax.monitoring.register_event_duration_secs_listener(self._count)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self._count)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[f"time/{name}"] += time.perf_counter() - start

    def read(self) -> dict[str, float]:
        """What was measured since the last reading."""
        reading = {**self._seconds, "compiles": self._compiles}
        self._seconds.clear()
        self._compiles = 0
        return reading

    def _count(self, event: str, duration_secs: float, **_: Any) -> None:
        self._compiles += (event == _COMPILE_EVENT) - (event == _CACHE_HIT_EVENT)
