"""Grouped-query attention, under the one kind of mask that every pass uses.

Each key has an *end*: key j is seen by the queries j <= i < ends[j]. That covers

- a causal sequence: every end is the length;
- packed rows: a token's end is the end of its sequence;
- shared prefixes: with a tree laid out depth first, it is the end of the token's subtree;
- padding: ends[j] = j + 1, so that a pad sees itself and nothing else sees it.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def contract(spec: str, a: jax.Array, b: jax.Array, out: DTypeLike | None = None) -> jax.Array:
    """An einsum in which float32 stays float32. By default, accelerators round it to fewer bits."""
    precision = "highest" if a.dtype == jnp.float32 else None
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=out)


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, ends: jax.Array, offset: jax.Array | int = 0
) -> jax.Array:
    """Attends from q[batch, queries, heads, width] to k, v[batch, keys, kv_heads, width].

    Args:
        q: The queries.
        k: The keys.
        v: The values.
        ends: [batch, keys], as the module describes.
        offset: The first query's index among the keys.
    """
    batch, queries, heads, width = q.shape
    _, keys, kv_heads, _ = k.shape
    query = offset + jnp.arange(queries)[:, None]
    visible = (jnp.arange(keys) <= query) & (query < ends[:, None, :])

    grouped = q.reshape(batch, queries, kv_heads, heads // kv_heads, width)
    scores = contract("bqhgw,bkhw->bhgqk", grouped, k, jnp.float32)
    scores = jnp.where(visible[:, None, None], scores * width**-0.5, -1e30)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return contract("bhgqk,bkhw->bqhgw", weights, v).reshape(q.shape)
