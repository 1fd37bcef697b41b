"""The policy's distribution over the next token. The sampler and the loss both call this."""

import dataclasses

import jax
import jax.numpy as jnp

from stepcredit.models.decoder import Decoder

NO_TOKEN = -1
_FORBIDDEN = -1e30  # Finite, so that 0 * log p stays 0.


@dataclasses.dataclass(frozen=True)
class Distribution:
    """How logits become probabilities.

    Attributes:
        vocabulary: Ids from here on are spare embedding rows, and have probability 0.
        temperature: The logits' divisor.
    """

    vocabulary: int
    temperature: float = 1.0

    def log_probs(self, logits: jax.Array, allowed: jax.Array | None = None) -> jax.Array:
        """Log-probabilities from logits[n, ids], over allowed[n, k] (padded with `NO_TOKEN`)."""
        rows, ids = logits.shape
        mask = jnp.arange(ids) < self.vocabulary
        if allowed is not None:
            listed = jnp.zeros((rows, ids), bool).at[jnp.arange(rows)[:, None], allowed]
            mask = listed.set(True, mode="drop", wrap_negative_indices=False)
        return jax.nn.log_softmax(jnp.where(mask, logits / self.temperature, _FORBIDDEN))


def token_log_probs(
    model: Decoder,
    hidden: jax.Array,
    tokens: jax.Array,
    allowed: jax.Array | None,
    distribution: Distribution,
    chunk: int,
) -> tuple[jax.Array, jax.Array]:
    """The log-probability of each token, and the entropy of the distribution it came from.

    Logits exist for only `chunk` columns at a time, in the backward pass too.

    Args:
        model: The policy.
        hidden: [rows, n, width], the final hidden states that predict the tokens.
        tokens: [rows, n].
        allowed: [rows, n, k] under constrained decoding, else None.
        distribution: As the sampler used it.
        chunk: The number of columns projected at once.
    """

    def column(x: tuple[jax.Array, jax.Array, jax.Array | None]) -> tuple[jax.Array, jax.Array]:
        hidden, tokens, allowed = x
        log_probs = distribution.log_probs(model.logits(hidden), allowed)
        chosen = jnp.take_along_axis(log_probs, tokens[:, None], axis=1)[:, 0]
        return chosen, -jnp.sum(jnp.exp(log_probs) * log_probs, axis=1)

    columns = jax.tree.map(lambda x: x.swapaxes(0, 1), (hidden, tokens, allowed))
    if chunk >= tokens.shape[1]:
        chosen, entropy = jax.vmap(column)(columns)
    else:
        chosen, entropy = jax.lax.map(jax.checkpoint(column), columns, batch_size=chunk)
    return chosen.T, entropy.T
