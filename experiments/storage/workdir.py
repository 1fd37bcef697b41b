"""A run's folder: who may write to it, and whether it is the same run."""

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
from ml_collections import ConfigDict

from stepcredit.experiments.settings import identity, loading

FORMAT = 1
_LIBRARIES = ("stepcredit", "jax", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")
_LOCK = ".lock"


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file so that a crash leaves either the old content or the new."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


class Workdir:
    """The paths of a run, and its `config.json`."""

    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise ValueError(f"the work directory must be on a local or mounted disk, not {path}")
        self.path = Path(path).expanduser()
        self.manifest = self.path / "config.json"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.rollouts = self.path / "rollouts"
        self.superseded = self.path / "superseded"
        self.tensorboard = self.path / "tensorboard"
        self.worker_log = self.path / "workers.log"

    @property
    def has_results(self) -> bool:
        return self.metrics.exists() or any(self.checkpoints.glob("*"))

    def store_initial_model(self, write: Callable[[Path], None]) -> None:
        """Keeps a model made from scratch, which `write` puts in the local folder it is given."""
        write(self.initial_model())

    def initial_model(self) -> Path:
        """A local folder with that model."""
        return self.path / "initial_model"

    def stored_config(self) -> ConfigDict:
        return loading.from_values(loading.flatten(self._read()["config"]))

    @contextlib.contextmanager
    def claim(self, config: ConfigDict) -> Iterator[None]:
        """Holds the folder for one run. One that belongs to anything else is refused."""
        if self.manifest.exists():
            self._read()
        elif any(self.path.glob("[!.]*")):
            raise ValueError(f"{self.path} holds other files; give an empty or new --workdir")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(f"another run is using {self.path}") from None
        with lock:
            if not self.has_results:
                self._write(config, hashes={})
            elif changes := identity.differences(self.stored_config(), config):
                raise ValueError(
                    f"{self.path} was trained with {', '.join(changes)}\n"
                    "Resume it with its own settings, or give another --workdir."
                )
            yield

    def check_hashes(self, hashes: Mapping[str, str]) -> None:
        """Refuses data or weights that changed although their names did not."""
        for name, stored in self._read()["hashes"].items():
            if hashes.get(name, stored) != stored:
                raise ValueError(
                    f"the {name} are no longer those that {self.path} was trained with; "
                    "restore them, or give another --workdir"
                )

    def record(self, config: ConfigDict, hashes: Mapping[str, str]) -> None:
        """Stores the config that now runs, once it is known to continue the stored one."""
        self.check_hashes(hashes)
        self._write(config, hashes)

    def _write(self, config: ConfigDict, hashes: Mapping[str, str]) -> None:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        versions["python"] = platform.python_version()
        earlier = []
        if self.has_results:
            stored = self._read()
            earlier = stored["earlier_versions"] + [stored["versions"]] * (
                stored["versions"] != versions
            )
        manifest = {
            "format": FORMAT,
            "versions": versions,
            "earlier_versions": earlier,
            "hashes": dict(hashes),
            "config": config.to_dict(),
        }
        write_whole(self.manifest, (json.dumps(manifest, indent=2) + "\n").encode())

    def _read(self) -> dict[str, Any]:
        try:
            manifest = dict(json.loads(self.manifest.read_bytes()))
            newer = manifest["format"] > FORMAT
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{self.path} is not a work directory: its config.json is missing or not ours"
            ) from error
        if newer:
            raise ValueError(f"{self.path} was written by a newer stepcredit; upgrade to open it")
        return manifest
