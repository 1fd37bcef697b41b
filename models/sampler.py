"""Samples replies with a KV cache: a jitted prefill, then a jitted decoding loop."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax.sharding import Mesh

from stepcredit.models import sharding
from stepcredit.models.decoder import Cache, Decoder
from stepcredit.models.logprobs import NO_TOKEN, Distribution
from stepcredit.models.sharding import Placement
from stepcredit.models.stopping import STOPPED
from stepcredit.models.tokenizer import Ids


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt to answer.

    Attributes:
        prompt: Its ids.
        seed: 64 bits that decide the reply, whatever else is in the batch.
        choices: For constrained decoding, the possible replies, each ending in a stop id.
    """

    prompt: Ids
    seed: int
    choices: tuple[Ids, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Reply:
    """A sampled reply.

    Attributes:
        tokens: Its ids, the stop id included.
        log_probs: Each token's log-probability under the distribution that it was drawn from.
        capped: Whether it was cut off at the length limit.
        states: [layers, width], the last prompt token's hidden state at the sampler's `layers`.
    """

    tokens: Ids
    log_probs: npt.NDArray[np.float32]
    capped: bool
    states: npt.NDArray[np.float32]


class _Prefilled(NamedTuple):
    cache: Cache
    hidden: jax.Array  # [batch, width], of the last prompt token
    lengths: jax.Array


class _Decoding(NamedTuple):
    column: jax.Array  # The next one to sample.
    tokens: jax.Array  # [batch, max_tokens], NO_TOKEN after the end
    log_probs: jax.Array
    state: jax.Array  # [batch], in the stop automaton
    open_choices: jax.Array | None  # [batch, choices], those that agree with the reply so far


def bucket(size: int, smallest: int) -> int:
    """Rounds up to `smallest` times a power of two, so that few shapes are ever compiled."""
    return smallest << max(0, -(-size // smallest) - 1).bit_length()


def _ends(lengths: jax.Array, prompt_width: int, keys: int) -> jax.Array:
    """The mask of left-padded prompts."""
    column = jnp.arange(keys)
    return jnp.where(column < prompt_width - lengths[:, None], column + 1, keys)


@functools.partial(jax.jit, static_argnames=("layers", "placement"))
def prefill(
    model: Decoder,
    ids: jax.Array,
    lengths: jax.Array,
    layers: tuple[int, ...],
    placement: Placement,
) -> tuple[_Prefilled, jax.Array]:
    """Runs left-padded prompts. Also gives the last token's states, [batch, layers, width]."""
    arch, (batch, width) = model.architecture, ids.shape
    shape = (arch.layers, batch, width, arch.kv_heads, arch.head_width)
    empty = jnp.zeros(shape, model.norm.weight.dtype)
    positions = jnp.maximum(0, jnp.arange(width) - (width - lengths[:, None]))
    last = jnp.full((batch, 1), width - 1)
    ends, cache = _ends(lengths, width, width), Cache(empty, empty).placed(placement)
    out = model.run(ids, positions, ends, cache=cache, tap=last, placement=placement)
    assert out.cache is not None
    assert out.taps is not None
    states = out.taps[np.array(layers, int), :, 0].swapaxes(0, 1).astype(jnp.float32)
    return _Prefilled(out.cache, out.hidden[:, -1], lengths), states


@functools.partial(jax.jit, static_argnames=("room", "placement"))
def spread(prefilled: _Prefilled, rows: jax.Array, room: int, placement: Placement) -> _Prefilled:
    """Gives each request its own copy of its prompt's cache, with room for the reply."""

    def copy(layer: jax.Array) -> jax.Array:
        padded = jnp.pad(layer[rows], ((0, 0), (0, room), (0, 0), (0, 0)))
        return placement.split(padded, sharding.HEADS)

    # A layer at a time, because each device gathers all the rows to pick out its own.
    cache = Cache(*(jax.lax.map(copy, part) for part in prefilled.cache))
    hidden, lengths = (placement.split(x[rows], sharding.ROWS) for x in prefilled[1:])
    return _Prefilled(cache.placed(placement), hidden, lengths)


@functools.partial(
    jax.jit,
    static_argnames=("distribution", "greedy", "max_tokens", "placement"),
    donate_argnames="prefilled",
)
def decode(
    model: Decoder,
    prefilled: _Prefilled,
    seeds: jax.Array,
    live: jax.Array,
    choices: jax.Array | None,
    automaton: jax.Array,
    *,
    distribution: Distribution,
    greedy: bool,
    max_tokens: int,
    placement: Placement,
) -> tuple[_Decoding, _Prefilled]:
    """Samples until every live row has stopped. Returning the cache lets it be updated in place."""
    batch, keys = prefilled.cache.keys.shape[1:3]
    prompt_width = keys - max_tokens
    ends = _ends(prefilled.lengths, prompt_width, keys)
    row_keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")

    def draw(now: _Decoding, hidden: jax.Array) -> _Decoding:
        allowed = None
        if choices is not None and now.open_choices is not None:
            allowed = jnp.where(now.open_choices, choices[:, :, now.column], NO_TOKEN)
        log_probs = distribution.log_probs(model.logits(hidden), allowed)
        if greedy:
            token = jnp.argmax(log_probs, axis=1)
        else:
            step_keys = jax.vmap(jax.random.fold_in, (0, None))(row_keys, now.column)
            token = jax.vmap(jax.random.categorical)(step_keys, log_probs)
        stopped = now.state == STOPPED
        return _Decoding(
            column=now.column + 1,
            tokens=now.tokens.at[:, now.column].set(jnp.where(stopped, NO_TOKEN, token)),
            log_probs=now.log_probs.at[:, now.column].set(log_probs[jnp.arange(batch), token]),
            state=jnp.where(stopped, STOPPED, automaton[now.state, token]),
            open_choices=None if allowed is None else allowed == token[:, None],
        )

    def unfinished(carry: tuple[_Decoding, Cache | None]) -> jax.Array:
        return (carry[0].column < max_tokens) & jnp.any(carry[0].state != STOPPED)

    def advance(carry: tuple[_Decoding, Cache | None]) -> tuple[_Decoding, Cache | None]:
        now, cache = carry
        last = now.column - 1
        ids = jnp.maximum(0, now.tokens[:, last, None])
        positions = prefilled.lengths[:, None] + last
        out = model.run(
            ids, positions, ends, cache=cache, offset=prompt_width + last, placement=placement
        )
        return draw(now, out.hidden[:, 0]), out.cache

    start = _Decoding(
        column=jnp.int32(0),
        tokens=jnp.full((batch, max_tokens), NO_TOKEN),
        log_probs=jnp.zeros((batch, max_tokens)),
        state=jnp.where(live, 0, STOPPED),
        open_choices=None if choices is None else jnp.ones(choices.shape[:2], bool),
    )
    first: tuple[_Decoding, Cache | None] = (draw(start, prefilled.hidden), prefilled.cache)
    end, cache = jax.lax.while_loop(unfinished, advance, first)
    assert cache is not None
    return end, prefilled._replace(cache=cache)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """Answers requests in batches of a few fixed shapes. Equal prompts are prefilled once.

    Attributes:
        mesh: Batches are split over `fsdp`, and heads over `tensor`. Where it spans several
            hosts, all must make the same calls.
        automaton: From `stop_automaton`. Its width is the number of real tokens.
        max_tokens: The longest reply.
        max_batch: The most requests that are decoded together.
        layers: The hidden states that each reply carries.
        attention: The back end of the prefill.
    """

    mesh: Mesh
    automaton: jax.Array
    max_tokens: int
    max_batch: int
    layers: tuple[int, ...] = ()
    attention: str = "xla"

    @property
    def placement(self) -> Placement:
        return Placement(self.mesh, self.attention)

    def __call__(
        self, model: Decoder, requests: Sequence[Request], temperature: float
    ) -> list[Reply]:
        """Samples one reply for each request. A temperature of 0 takes the likeliest tokens."""
        order = sorted(range(len(requests)), key=lambda i: (len(p := requests[i].prompt), p))
        replies: dict[int, Reply] = {}
        for first in range(0, len(order), self.max_batch):
            batch = order[first : first + self.max_batch]
            answers = self._batch(model, [requests[i] for i in batch], temperature)
            replies.update(zip(batch, answers, strict=True))
        return [replies[i] for i in range(len(requests))]

    def _rows(self, count: int) -> int:
        devices = self.mesh.shape["fsdp"]
        return bucket(count, devices * max(1, self.max_batch // (8 * devices)))

    def _batch(
        self, model: Decoder, requests: Sequence[Request], temperature: float
    ) -> list[Reply]:
        row_of = {prompt: i for i, prompt in enumerate(dict.fromkeys(r.prompt for r in requests))}
        ids = np.zeros((self._rows(len(row_of)), bucket(max(map(len, row_of)), 32)), np.int32)
        lengths = np.ones(len(ids), np.int32)
        for prompt, row in row_of.items():
            ids[row, -len(prompt) :], lengths[row] = prompt, len(prompt)
        prefilled, states = prefill(
            model, *sharding.shard_rows((ids, lengths), self.mesh), self.layers, self.placement
        )

        size = self._rows(len(requests))
        live = np.arange(size) < len(requests)
        rows = np.resize(np.array([row_of[r.prompt] for r in requests], np.int32), size)
        seeds = np.resize(np.array([r.seed for r in requests], np.uint64), size)
        inputs = (rows, seeds.view(np.uint32).reshape(size, 2), live, self._choices(requests, size))
        on_device = sharding.shard_rows(inputs, self.mesh)
        prefilled = spread(prefilled, on_device[0], self.max_tokens, self.placement)  # Frees one.
        end, _ = decode(
            model,
            prefilled,
            *on_device[1:],
            self.automaton,
            distribution=Distribution(self.automaton.shape[1], temperature or 1.0),
            greedy=temperature == 0,
            max_tokens=self.max_tokens,
            placement=self.placement,
        )
        tokens, log_probs, state = sharding.to_host(end[1:4])
        states = sharding.to_host(states) if self.layers else np.zeros(states.shape, np.float32)
        counts = np.sum(tokens[live] != NO_TOKEN, axis=1).tolist()
        return [
            Reply(
                tuple(tokens[i, :n].tolist()),
                log_probs[i, :n],
                bool(state[i] != STOPPED),
                states[rows[i]],
            )
            for i, n in enumerate(counts)
        ]

    def _choices(self, requests: Sequence[Request], size: int) -> npt.NDArray[np.int32] | None:
        """The possible replies as a table [size, choices, max_tokens]."""
        if all(request.choices is None for request in requests):
            return None
        if not all(request.choices for request in requests):
            raise ValueError("constrained decoding needs at least one choice for every request")
        most = bucket(max(len(request.choices or ()) for request in requests), 16)
        table = np.full((size, most, self.max_tokens), NO_TOKEN, np.int32)
        for row, request in zip(table, requests, strict=False):
            filled = _choice_table(request.choices, self.max_tokens)
            row[: len(filled)] = filled
        return table


@functools.lru_cache(maxsize=4096)
def _choice_table(choices: tuple[Ids, ...], width: int) -> npt.NDArray[np.int32]:
    return np.array([choice + (NO_TOKEN,) * (width - len(choice)) for choice in choices], np.int32)
