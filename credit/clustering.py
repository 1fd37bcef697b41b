"""BiPACE's one-pass cosine clustering of each group's fingerprints."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from stepcredit.credit.compilation import compiled
from stepcredit.credit.returns import Scalar
from stepcredit.credit.rollouts import Rollouts
from stepcredit.credit.sets import is_first, set_size, set_sum, subdivide

_SLACK = 1e-6  # Lets equal fingerprints meet at radius 0, whatever the rounding.


@compiled()
def cluster(rollouts: Rollouts, radius: Scalar = 0.1) -> Array:
    """Partitions each group by its steps' `embedding` (arXiv 2606.25556).

    In order of episode and step, a fingerprint x joins the most similar centroid c (the earliest
    on a tie) if 1 − cos(x, c) ≤ radius + 1e-6, and otherwise starts a cluster. Joining a cluster
    whose new size is m moves its centroid to unit(c + (x − c) / m).

    Returns:
        A partition that names each cluster by its first step, to use in place of `rollouts.state`.
    """
    codes, table = rollouts._field("embedding"), rollouts._field("fingerprints")
    # List the distinct fingerprints group by group, and find each step's place in its group's list.
    same = subdivide(rollouts.group, codes)
    rank = (jnp.cumsum(is_first(same), dtype=jnp.int32) - 1)[same]
    listed = jnp.zeros(len(codes) + rollouts._most_distinct, codes.dtype).at[rank].set(codes)
    place = rank - rank[rollouts.group]
    steps, distinct = set_size(rollouts.group), set_sum(is_first(same), rollouts.group)

    def cluster_with(width: int, start: Array, clusters: Array) -> Array:
        vectors = table[jax.lax.dynamic_slice_in_dim(listed, rank[start], width)]
        return _assign(_cosines(vectors), place, start, start + steps[start], radius, clusters)

    # Small groups get small tables, so that one large group does not slow the rest.
    widths = [rollouts._most_distinct >> shift for shift in (8, 6, 4, 2, 0)]
    widths = [width for width in widths if width >= 32]
    branches = [functools.partial(cluster_with, width) for width in widths]

    def cluster_group(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, clusters = carry
        fitting = jnp.sum(jnp.array(widths) < distinct[start])
        return start + steps[start], jax.lax.switch(fitting, branches, start, clusters)

    real = rollouts.mask.sum()
    start = jnp.int32(0), jnp.zeros_like(codes)
    clusters = jax.lax.while_loop(lambda carry: carry[0] < real, cluster_group, start)[1]
    return subdivide(rollouts.group, clusters)


def _cosines(vectors: Array) -> Array:
    products = jnp.matmul(vectors, vectors.T, precision="highest")
    norms = jnp.sqrt(jnp.maximum(jnp.diagonal(products), 1e-30))
    return jnp.where(jnp.eye(len(vectors), dtype=bool), 1.0, products / jnp.outer(norms, norms))


def _assign(
    cosines: Array, place: Array, start: Array, stop: Array, radius: Scalar, clusters: Array
) -> Array:
    """Writes the cluster numbers of one group's steps into `clusters[start:stop]`.

    A centroid is held as its cosines with the group's distinct fingerprints. Those are linear in
    the centroid, so they follow its update, and no step touches a fingerprint's full width.
    """

    def visit(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centroids, sizes, clusters = carry
        similarity = jnp.where(sizes > 0, centroids[:, place[step]], -jnp.inf)
        nearest = jnp.argmax(similarity)
        joins = 1 - similarity[nearest] <= radius + _SLACK
        chosen = jnp.where(joins, nearest, jnp.sum(sizes > 0))
        share = 1 / (sizes[chosen] + 1)
        centroid = centroids[chosen]
        squared_norm = 1 - 2 * share * (1 - share) * (1 - centroid[place[step]])
        moved = centroid + share * (cosines[place[step]] - centroid)
        moved /= jnp.sqrt(jnp.maximum(squared_norm, 1e-12))
        clusters = clusters.at[step].set(chosen.astype(clusters.dtype))
        return centroids.at[chosen].set(moved), sizes.at[chosen].add(1), clusters

    empty = jnp.zeros_like(cosines), jnp.zeros(len(cosines), cosines.dtype), clusters
    assigned: Array = jax.lax.fori_loop(start, stop, visit, empty)[2]
    return assigned
