"""Metrics and rollout files."""

import io
import itertools
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorboardX
from ml_collections import ConfigDict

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


def _rollout_files(folder: Path) -> list[Path]:
    files = folder.rglob("[0-9]" * 6 + "-host*")
    return [path for path in files if path.name.partition(".")[2] in ("jsonl", "fingerprints.npy")]


def _set_aside(workdir: Workdir, first: int) -> Path | None:
    """Moves what was logged from iteration `first` on to a new folder, if there is any."""
    logged = workdir.metrics.read_bytes() if workdir.metrics.exists() else b""
    *whole_lines, _ = logged.split(b"\n")
    kept = b"".join(line + b"\n" for line in whole_lines if json.loads(line)["iteration"] < first)
    late = [path for path in _rollout_files(workdir.rollouts) if _iteration_of(path) >= first]
    if kept == logged and not late:
        return None
    folders = (workdir.superseded / str(number) for number in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir(parents=True)
    (folder / workdir.metrics.name).write_bytes(logged.removeprefix(kept))
    for path in late:
        path.rename(folder / path.name)
    write_whole(workdir.metrics, kept)
    return folder


class Logs:
    """Writes from iteration `first` on.

    Attributes:
        superseded: Where the lines and files that a run had already written from there went.
    """

    def __init__(self, workdir: Workdir, first: int, config: ConfigDict) -> None:
        max_rollout_mb = config.log.max_rollout_mb
        self._workdir = workdir
        self._max_rollout_bytes = math.inf if max_rollout_mb is None else max_rollout_mb * 1e6
        workdir.rollouts.mkdir(exist_ok=True)
        self.superseded = _set_aside(workdir, first)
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
        host_of: Mapping[str, int],
    ) -> None:
        """Writes each host's groups to a file, beside the table that `fingerprint` indexes."""
        for host in sorted(set(host_of.values())):
            path = self._workdir.rollouts / f"{iteration:06d}-host{host}.jsonl"
            played = [record for record in records if host_of[record["group"]] == host]
            if fingerprints is not None:
                used, rows = np.unique([r["fingerprint"] for r in played], return_inverse=True)
                played = [{**r, "fingerprint": row} for r, row in zip(played, rows, strict=True)]
                np.save(table := io.BytesIO(), fingerprints[used])
                write_whole(path.with_suffix(".fingerprints.npy"), table.getvalue())
            write_whole(path, b"".join(map(json_line, played)))
        self._bound_disk_use()

    def close(self) -> None:
        self._board.close()

    def _bound_disk_use(self) -> None:
        log = self._workdir.worker_log
        if log.exists() and log.stat().st_size > _MAX_WORKER_LOG_BYTES:
            os.truncate(log, 0)
        if self._max_rollout_bytes == math.inf:
            return
        files = _rollout_files(self._workdir.rollouts) + _rollout_files(self._workdir.superseded)
        sizes = {path: path.stat().st_size for path in files}
        while sum(sizes.values()) > self._max_rollout_bytes:
            oldest = min(map(_iteration_of, sizes))
            for path in [path for path in sizes if _iteration_of(path) == oldest]:
                path.unlink()
                del sizes[path]
