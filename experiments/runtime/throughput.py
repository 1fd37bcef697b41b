"""Tokens per second, and how much of the devices' own matrix-multiply rate the update reaches."""

import time
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import Mesh

from stepcredit.models import Architecture
from stepcredit.models.arithmetic import contract


def matmul_rate(mesh: Mesh, dtype: str, side: int | None = None, repeats: int = 3) -> float:
    """The mesh's FLOP/s: one device's best on a large square product, times the devices.

    The simulated devices of a CPU share its cores, so they count as one for each host.
    """
    device = mesh.local_devices[0]
    on_cpu = device.platform == "cpu"
    side = side or (768 if on_cpu else 8192)
    matrix = jax.device_put(np.ones((side, side), jax.numpy.dtype(dtype)), device)
    seconds = []
    for _ in range(1 + repeats):  # The first compiles.
        start = time.perf_counter()
        _square(matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds) * (jax.process_count() if on_cpu else mesh.size)


@jax.jit
def _square(matrix: jax.Array) -> jax.Array:
    return contract("ti,io->to", matrix, matrix)


def update_flops(arch: Architecture, work: Mapping[str, int], *, frozen: bool = False) -> float:
    """Of the policy's forward and backward passes over `packing.Rows.work`.

    A shared token counts once. Padding, remat, adapters and a vision tower do not count at all.
    `frozen` weights get no gradient, which saves one of their three products.
    """
    weights = (
        arch.block_parameters * work["computed"] + arch.width * arch.vocab_size * work["reads"]
    )
    attention = 2 * arch.layers * arch.heads * arch.head_width * work["pairs"]
    return 2.0 * ((2 if frozen else 3) * weights + 3 * attention)


def shared_share(work: Mapping[str, int]) -> float:
    """The share of tokens that prefix sharing saved."""
    return 1 - work["computed"] / work["tokens"]
