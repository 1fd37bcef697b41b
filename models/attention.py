"""Grouped-query attention, under the one kind of mask that every pass uses.

Each key has an *end*: key j is seen by the queries j <= i < ends[j]. That covers

- a causal sequence: every end is the length;
- packed rows: a token's end is the end of its sequence;
- shared prefixes: with a tree laid out depth first, it is the end of the token's subtree;
- padding: ends[j] = j + 1, so that a pad sees itself and nothing else sees it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from stepcredit.models import sharding
from stepcredit.models.architecture import Architecture
from stepcredit.models.kernels import KERNELS, TILE, visible
from stepcredit.models.sharding import Placement


def contract(spec: str, a: jax.Array, b: jax.Array, out: DTypeLike | None = None) -> jax.Array:
    """An einsum in which float32 stays float32. By default, accelerators round it to fewer bits."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=out)


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    ends: jax.Array,
    offset: jax.Array | int = 0,
    placement: Placement = sharding.ANYWHERE,
) -> jax.Array:
    """Attends from q[batch, queries, heads, width] to k, v[batch, keys, kv_heads, width].

    Args:
        q: The queries.
        k: The keys.
        v: The values.
        ends: [batch, keys], as the module describes.
        offset: The first query's index among the keys.
        placement: Its `attention` is "xla", the reference, or one of `KERNELS`. Those serve whole
            rows: decoding, and rows shorter than a tile, always use the reference.
    """
    batch, queries, heads, width = q.shape
    _, keys, kv_heads, _ = k.shape
    if placement.attention != "xla" and TILE <= queries == keys:
        return _fused(q, k, v, ends, placement)
    grouped = q.reshape(batch, queries, kv_heads, heads // kv_heads, width)
    scores = contract("bqhgw,bkhw->bhgqk", grouped, k, jnp.float32)
    scores = jnp.where(visible(ends, queries, offset)[:, None, None], scores * width**-0.5, -1e30)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return contract("bhgqk,bkhw->bqhgw", weights, v).reshape(q.shape)


def _fused(
    q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, placement: Placement
) -> jax.Array:
    """Runs a kernel on each device's own rows and heads."""
    kernel, mesh = KERNELS[placement.attention], placement.mesh
    _, length, heads, _ = q.shape
    if mesh is not None and mesh.size > 1:
        if heads % mesh.shape["tensor"] == 0:  # Each device needs whole key-value heads.
            copies = mesh.shape["tensor"] // math.gcd(k.shape[2], mesh.shape["tensor"])
            k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))
        spec = sharding.layout(q.shape, sharding.HEADS, mesh).spec
        specs = (spec, spec, spec, sharding.layout(ends.shape, sharding.ROWS, mesh).spec)
        kernel = jax.shard_map(kernel, mesh=mesh, in_specs=specs, out_specs=spec, check_vma=False)
    pads = jnp.arange(length, length + -length % TILE)
    q, k, v = (jnp.pad(x, ((0, 0), (0, len(pads)), (0, 0), (0, 0))) for x in (q, k, v))
    ends = jnp.concatenate([ends, jnp.broadcast_to(pads + 1, (len(ends), len(pads)))], axis=1)
    return kernel(q, k, v, ends)[:, :length]


def default_back_end(platform: str, dtype: str) -> str:
    """The platform's kernel. Neither computes in full float32, so that gets the reference."""
    return {"tpu": "splash", "gpu": "cudnn"}.get(platform, "xla") if dtype == "bfloat16" else "xla"


def check_back_end(placement: Placement, arch: Architecture, dtype: str) -> None:
    """Refuses a kernel that fails here, or whose output or gradient is not the reference's."""
    if placement.attention == "xla":
        return
    rows = placement.mesh.shape["fsdp"] if placement.mesh else 1
    rng, length = np.random.default_rng(0), 256
    q, k, v, cotangent = (
        rng.normal(size=(rows, length, heads, arch.head_width)).astype(jnp.dtype(dtype))
        for heads in (arch.heads, arch.kv_heads, arch.kv_heads, arch.heads)
    )
    # A prefix with two branches, then padding.
    ends: Any = np.tile([240] * 100 + [170] * 70 + [240] * 70 + [*range(241, 257)], (rows, 1))

    def results(where: Placement, *qkv: jax.Array) -> list[jax.Array]:
        mixed, backward = jax.vjp(lambda q, k, v: attention(q, k, v, ends, 0, where), *qkv)
        return [x.astype(jnp.float32) for x in (mixed, *backward(cotangent))]

    def gaps(*qkv: jax.Array) -> jax.Array:
        pairs = zip(results(placement, *qkv), results(sharding.ANYWHERE, *qkv), strict=True)
        return jnp.stack([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in pairs])

    fix = "\nSet compute.attention=xla, which needs more memory."
    try:
        gap = float(np.max(sharding.to_host(jax.jit(gaps)(q, k, v))))
    except Exception as error:  # Compilers and drivers raise many unrelated types.
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"{placement.attention} attention fails here: {reason}{fix}") from error
    if not gap < 0.05:  # Rounding to bfloat16 gives under 0.01.
        raise ValueError(f"{placement.attention} attention is {gap:.0%} off the reference{fix}")
