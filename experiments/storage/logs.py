"""Metrics and rollout files."""

import io
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorboardX

from stepcredit.experiments.storage.workdir import Workdir, write_whole

_MAX_WORKER_LOG_BYTES = 10_000_000


def _plain(value: Any) -> Any:
    """A value that strict JSON can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(record: Mapping[str, Any]) -> bytes:
    text = json.dumps({key: _plain(value) for key, value in record.items()}, ensure_ascii=False)
    return (text + "\n").encode(errors="backslashreplace")  # A lone surrogate becomes \udXXX.


def _iteration_of(rollout_file: Path) -> int:
    return int(rollout_file.name.partition("-")[0])


class Logs:
    """Writes from iteration `first` on. What an interrupted run wrote from there is dropped."""

    def __init__(self, workdir: Workdir, first: int, max_rollout_mb: float | None) -> None:
        self._workdir = workdir
        self._max_rollout_bytes = math.inf if max_rollout_mb is None else max_rollout_mb * 1e6
        if workdir.metrics.exists():
            *whole_lines, _ = workdir.metrics.read_bytes().split(b"\n")
            kept = [line + b"\n" for line in whole_lines if json.loads(line)["iteration"] < first]
            write_whole(workdir.metrics, b"".join(kept))
        workdir.rollouts.mkdir(exist_ok=True)
        for path in self._rollout_files():
            if _iteration_of(path) >= first:
                path.unlink()
        self._board = tensorboardX.SummaryWriter(
            str(workdir.tensorboard), purge_step=first, filename_suffix=f".{first}", flush_secs=10
        )

    def write_metrics(self, iteration: int, metrics: Mapping[str, Any]) -> None:
        with self._workdir.metrics.open("ab") as file:
            file.write(json_line({"iteration": iteration, **metrics}))
        for key, value in metrics.items():
            if isinstance(_plain(value), int | float):
                self._board.add_scalar(key, value, iteration)

    def write_rollouts(
        self,
        iteration: int,
        records: Sequence[Mapping[str, Any]],
        fingerprints: npt.NDArray[np.float32] | None,
    ) -> None:
        """Writes step records, and beside them the table that their `fingerprint` indexes."""
        path = self._workdir.rollouts / f"{iteration:06d}-host0.jsonl"
        if fingerprints is not None:
            np.save(table := io.BytesIO(), fingerprints)
            write_whole(path.with_suffix(".fingerprints.npy"), table.getvalue())
        write_whole(path, b"".join(map(json_line, records)))
        self._bound_disk_use()

    def close(self) -> None:
        self._board.close()

    def _rollout_files(self) -> list[Path]:
        files = self._workdir.rollouts.glob("[0-9]" * 6 + "-host*")
        return [p for p in files if p.name.partition(".")[2] in ("jsonl", "fingerprints.npy")]

    def _bound_disk_use(self) -> None:
        log = self._workdir.worker_log
        if log.exists() and log.stat().st_size > _MAX_WORKER_LOG_BYTES:
            os.truncate(log, 0)
        if self._max_rollout_bytes == math.inf:
            return
        sizes = {path: path.stat().st_size for path in self._rollout_files()}
        while sum(sizes.values()) > self._max_rollout_bytes:
            oldest = min(map(_iteration_of, sizes))
            for path in [path for path in sizes if _iteration_of(path) == oldest]:
                path.unlink()
                del sizes[path]
