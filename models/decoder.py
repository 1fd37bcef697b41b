"""The decoder-only transformer.

Weights keep their Hugging Face names and [out, in] layout. The blocks' weights are stacked along
a leading axis and scanned, so compile time does not grow with depth. The model computes in the
dtype of its weights, except for norms, softmax and logits, which are float32.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from stepcredit.models import sharding
from stepcredit.models.architecture import Architecture
from stepcredit.models.attention import attention, contract


class Cache(NamedTuple):
    """Past keys and values, each [layers, batch, length, kv_heads, head_width]."""

    keys: jax.Array
    values: jax.Array

    def placed(self, placement: sharding.Placement) -> "Cache":
        return Cache(*(placement.split(part, sharding.CACHE) for part in self))


class Pass(NamedTuple):
    """What one pass through the blocks gives."""

    hidden: jax.Array  # [batch, length, width], after the final norm
    taps: jax.Array | None  # [layers + 1, batch, taps, width], numbered as Hugging Face does
    cache: Cache | None


@dataclasses.dataclass(frozen=True)
class _Context:
    """What every block needs to know about the tokens of a pass."""

    angles: jax.Array  # [batch, length, 1, head_width / 2]
    ends: jax.Array
    offset: jax.Array | int
    placement: sharding.Placement


class Adapter(nnx.Module):
    """A low-rank change, scale · B·A, to a weight of `shape`. B starts at 0."""

    def __init__(self, shape: tuple[int, ...], rank: int, scale: float, rngs: nnx.Rngs) -> None:
        *stack, outputs, inputs = shape
        start = jax.random.uniform(rngs(), (*stack, rank, inputs), minval=-1) * inputs**-0.5
        self.lora_a = nnx.Param(start)
        self.lora_b = nnx.Param(jnp.zeros((*stack, outputs, rank)))
        self.scale = scale

    def __call__(self, x: jax.Array) -> jax.Array:
        low = contract("...i,ri->...r", x, self.lora_a[...])
        return contract("...r,or->...o", low * self.scale, self.lora_b[...])

    def change(self) -> jax.Array:
        return self.scale * contract("...or,...ri->...oi", self.lora_b[...], self.lora_a[...])


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, *, bias: bool = False) -> None:
        self.weight = nnx.Param(jax.random.normal(rngs(), (outputs, inputs)) * inputs**-0.5)
        self.bias = nnx.data(nnx.Param(jnp.zeros(outputs)) if bias else None)
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = contract("...i,oi->...o", x, self.weight[...])
        if self.adapter is not None:
            y += self.adapter(x)
        return y if self.bias is None else y + self.bias[...]


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.ones(width))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + self.eps)
        return unit.astype(x.dtype) * self.weight[...]


def _rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class SelfAttention(nnx.Module):
    def __init__(self, arch: Architecture, rngs: nnx.Rngs) -> None:
        queries, keys = arch.heads * arch.head_width, arch.kv_heads * arch.head_width
        self.head_width = arch.head_width
        self.q_proj = Linear(arch.width, queries, rngs, bias=arch.qkv_bias)
        self.k_proj = Linear(arch.width, keys, rngs, bias=arch.qkv_bias)
        self.v_proj = Linear(arch.width, keys, rngs, bias=arch.qkv_bias)
        self.o_proj = Linear(queries, arch.width, rngs, bias=arch.out_bias)
        self.q_norm = nnx.data(RMSNorm(arch.head_width, arch.norm_eps) if arch.qk_norm else None)
        self.k_norm = nnx.data(RMSNorm(arch.head_width, arch.norm_eps) if arch.qk_norm else None)

    def __call__(
        self, x: jax.Array, context: _Context, cache: Cache | None, layer: jax.Array
    ) -> tuple[jax.Array, Cache | None]:
        q, k, v = (
            project(x).reshape(*x.shape[:2], -1, self.head_width)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = _rotate(q, context.angles), _rotate(k, context.angles)
        if cache is not None:
            corner = (layer, 0, context.offset, 0, 0)
            cache = Cache(
                jax.lax.dynamic_update_slice(cache.keys, k[None], corner),
                jax.lax.dynamic_update_slice(cache.values, v[None], corner),
            ).placed(context.placement)
            seen = context.ends.shape[1]
            k, v = cache.keys[layer, :, :seen], cache.values[layer, :, :seen]
        mixed = attention(q, k, v, context.ends, context.offset, context.placement)
        return self.o_proj(mixed.reshape(*x.shape[:2], -1)), cache


class MLP(nnx.Module):
    def __init__(self, arch: Architecture, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(arch.width, arch.mlp_width, rngs, bias=arch.mlp_bias)
        self.up_proj = Linear(arch.width, arch.mlp_width, rngs, bias=arch.mlp_bias)
        self.down_proj = Linear(arch.mlp_width, arch.width, rngs, bias=arch.mlp_bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, arch: Architecture, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.self_attn = SelfAttention(arch, rngs)
        self.post_attention_layernorm = RMSNorm(arch.width, arch.norm_eps)
        self.mlp = MLP(arch, rngs)

    def __call__(
        self, x: jax.Array, context: _Context, cache: Cache | None, layer: jax.Array
    ) -> tuple[jax.Array, Cache | None]:
        mixed, cache = self.self_attn(self.input_layernorm(x), context, cache, layer)
        x = context.placement.split(x + mixed, sharding.ROWS)
        x += self.mlp(self.post_attention_layernorm(x))
        return context.placement.split(x, sharding.ROWS), cache


class Decoder(nnx.Module):
    """A language model: `model(ids[batch, length])` gives float32 logits.

    It is a pytree of its weights, so it goes through `jax.jit`, `jax.grad` and optax as it is.
    """

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = arch = architecture
        self.embed_tokens = Linear(arch.width, arch.vocab_size, rngs)
        keys = jax.random.split(rngs(), arch.layers)
        self.layers = jax.vmap(lambda key: Block(arch, nnx.Rngs(key)))(keys)
        self.norm = RMSNorm(arch.width, arch.norm_eps)
        self.lm_head = nnx.data(
            None if arch.tied_head else Linear(arch.width, arch.vocab_size, rngs)
        )

    def __call__(self, ids: ArrayLike) -> jax.Array:
        ids = jnp.asarray(ids)
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"ids must be integers [batch, length], not {ids.dtype}{ids.shape}")
        positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
        return self.logits(self.run(ids, positions, jnp.full(ids.shape, ids.shape[1])).hidden)

    def run(
        self,
        ids: jax.Array,
        positions: jax.Array,
        ends: jax.Array,
        *,
        cache: Cache | None = None,
        offset: jax.Array | int = 0,
        tap: jax.Array | None = None,
        remat: bool = False,
        placement: sharding.Placement = sharding.ANYWHERE,
    ) -> Pass:
        """Runs the blocks.

        Args:
            ids: [batch, length].
            positions: [batch, length], each token's position in its own sequence.
            ends: [batch, keys], the mask: see `attention`.
            cache: Keys and values. These tokens' are written into it at `offset`.
            offset: The number of keys before these tokens.
            tap: [batch, taps], the columns whose hidden states are wanted from every layer.
            remat: Whether the backward pass recomputes each block, to save memory.
            placement: The mesh and the attention back end.
        """
        angles = positions[..., None, None] * self.architecture.rotary_frequencies()
        context = _Context(angles, ends, offset, placement)

        def tapped(x: jax.Array) -> jax.Array | None:
            return None if tap is None else jnp.take_along_axis(x, tap[..., None], axis=1)

        def block(
            carry: tuple[jax.Array, Cache | None], layer: tuple[Block, jax.Array]
        ) -> tuple[tuple[jax.Array, Cache | None], jax.Array | None]:
            (x, cache), (weights, index) = carry, layer
            return weights(x, context, cache, index), tapped(x)

        (x, cache), taps = jax.lax.scan(
            jax.checkpoint(block, prevent_cse=False) if remat else block,
            (placement.split(self.embed_tokens.weight[...][ids], sharding.ROWS), cache),
            (self.layers, jnp.arange(self.architecture.layers)),
        )
        hidden = self.norm(x)
        if taps is not None:
            taps = jnp.concatenate([taps, jnp.asarray(tapped(hidden))[None]])
        return Pass(hidden, taps, cache)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Projects hidden[..., width] onto the vocabulary."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        return contract("...w,vw->...v", hidden, head.weight[...], jnp.float32)

    def astype(self, dtype: DTypeLike) -> Self:
        """A copy with its weights in another dtype."""
        copy: Self = jax.tree.map(lambda weight: weight.astype(dtype), self)
        return copy
