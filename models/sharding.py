"""How weights and batches are laid out on devices. The model itself knows nothing of it."""

import re
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")

# The first pattern found in a weight's name gives the mesh axes of its last dimensions. The
# optimiser's moments have the same names as their weights, so they follow the same rules.
RULES = (
    (r"(q|k|v|gate|up)_proj\.weight", ("tensor", "fsdp")),
    (r"(o|down)_proj\.weight", ("fsdp", "tensor")),
    (r"(embed_tokens|lm_head)\.weight", ("tensor", "fsdp")),
)


def make_mesh(fsdp: int | None = None, tensor: int = 1) -> Mesh:
    """A mesh over the first `fsdp * tensor` devices. By default `fsdp` takes all that are left."""
    devices = jax.devices()
    shape = (len(devices) // tensor if fsdp is None else fsdp, tensor)
    if not 0 < shape[0] * shape[1] <= len(devices):
        raise ValueError(
            f"mesh.fsdp={fsdp} x mesh.tensor={tensor} does not fit {len(devices)} device(s)"
        )
    return jax.make_mesh(
        shape, ("fsdp", "tensor"), (AxisType.Auto,) * 2, devices=devices[: shape[0] * shape[1]]
    )


def name_of(path: tuple[Any, ...]) -> str:
    """A leaf's dotted name, such as `layers.mlp.up_proj.weight`."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def weight_shardings(tree: Tree, mesh: Mesh) -> Tree:
    """A sharding for each leaf. A dimension that its mesh axis does not divide stays whole."""

    def sharding(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
        axes = next((axes for pattern, axes in RULES if re.search(pattern, name_of(path))), ())
        padded = (None,) * (leaf.ndim - len(axes)) + axes
        spec = [
            axis if axis and mesh.shape[axis] > 1 and size % mesh.shape[axis] == 0 else None
            for axis, size in zip(padded, leaf.shape, strict=True)
        ]
        return NamedSharding(mesh, PartitionSpec(*spec) if any(spec) else PartitionSpec())

    shardings: Tree = jax.tree.map_with_path(sharding, tree)
    return shardings


def constrain(tree: Tree, mesh: Mesh) -> Tree:
    """Under `jax.jit`, keeps arrays that are named like weights sharded like them."""
    constrained: Tree = jax.lax.with_sharding_constraint(tree, weight_shardings(tree, mesh))
    return constrained


def shard_rows(tree: Tree, mesh: Mesh) -> Tree:
    """Puts host arrays on the mesh, split along their first axis."""
    sharded: Tree = jax.device_put(tree, NamedSharding(mesh, PartitionSpec("fsdp")))
    return sharded
