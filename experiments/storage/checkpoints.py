"""Orbax checkpoints. Arrays are stored by dotted name, so they restore onto any mesh."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from stepcredit.models.sharding import name_of


def _by_name(tree: Any) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


class Checkpoints:
    """One folder for each saved iteration. Orbax ignores a folder that it never finished.

    With `keep=None` the folder is only read, which is safe while a run is writing to it.
    """

    def __init__(self, folder: Path, keep: int | None = None) -> None:
        if keep is None:
            options = ocp.CheckpointManagerOptions(read_only=True)
        else:
            options = ocp.CheckpointManagerOptions(
                preservation_policy=ocp.checkpoint_managers.LatestN(keep),
                cleanup_tmp_directories=True,
                enable_async_checkpointing=False,
            )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    @property
    def latest(self) -> int:
        """The last saved iteration, or 0."""
        return int(self._manager.latest_step() or 0)

    def save(self, iteration: int, items: Mapping[str, Any]) -> None:
        saves = {name: ocp.args.StandardSave(_by_name(tree)) for name, tree in items.items()}
        self._manager.save(iteration, args=ocp.args.Composite(**saves))

    def restore(self, like: Mapping[str, Any]) -> dict[str, Any]:
        """The latest version of these items, each with the structure and sharding of `like`.

        The arrays of `like` are freed first, so that two copies never share the devices.
        """
        abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, dict(like))
        for array in jax.tree.leaves(dict(like)):
            array.delete()
        loads = {name: ocp.args.StandardRestore(_by_name(tree)) for name, tree in abstract.items()}
        try:
            stored = self._manager.restore(self.latest, args=ocp.args.Composite(**loads))
        except Exception as error:  # Orbax and TensorStore raise many unrelated types.
            folder = self._manager.directory / str(self.latest)
            reason = str(error).partition("\n")[0][:300]
            raise ValueError(f"cannot restore the checkpoint {folder}: {reason}") from error
        return {
            name: jax.tree.unflatten(
                jax.tree.structure(tree), map(stored[name].get, _by_name(tree))
            )
            for name, tree in like.items()
        }

    def close(self) -> None:
        self._manager.close()
