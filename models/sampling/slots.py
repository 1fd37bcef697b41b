"""The host's record of the request in each slot, and of its reply so far."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from stepcredit.models.logprobs import NO_TOKEN
from stepcredit.models.packing import bucket
from stepcredit.models.sampling.programs import SamplingParams
from stepcredit.models.sampling.sampler import Reply, Request
from stepcredit.models.tokenizer import Ids
from stepcredit.models.vision import pictures


@dataclasses.dataclass
class Generation:
    """A request on its way to a reply.

    Attributes:
        max_tokens: The most that its reply can have.
        turn: How many requests its slot has had, this one included.
        dispatched: The tokens that the devices have been asked for, which is 0 until the prefill
            ends. They may be more than the reply turns out to have.
    """

    request: Request
    temperature: float
    max_tokens: int
    turn: int
    dispatched: int = 0
    tokens: list[int] = dataclasses.field(default_factory=list)
    log_probs: list[float] = dataclasses.field(default_factory=list)
    entropy: list[float] = dataclasses.field(default_factory=list)
    states: npt.NDArray[np.float32] | None = None

    @property
    def may_be_decoding(self) -> bool:
        return 0 < self.dispatched < self.max_tokens

    @functools.cached_property
    def first_position(self) -> int:
        return pictures.next_position(self.request.prompt)

    def reply(self, *, stopped: bool) -> Reply:
        assert self.states is not None
        log_probs, entropy = np.array([self.log_probs, self.entropy], np.float32)
        return Reply(tuple(self.tokens), log_probs, not stopped, self.states, entropy)


def padded_choice_count(count: int) -> int:
    """Spare choices cost little, and each size multiplies the programs to compile."""
    return count and bucket(count, 16 if count <= 16 else 128)


def sampling_params(
    slots: npt.NDArray[np.int32],
    generations: Sequence[Mapping[int, Generation]],
    choices: int,
    reply_tokens: int,
) -> SamplingParams:
    """The parameters of slots[devices, rows], given each device's generations by slot."""
    numbers = np.zeros((3, *slots.shape), np.int32)
    temperatures = np.ones(slots.shape, np.float32)
    seeds = np.zeros((*slots.shape, 1), np.uint64)
    table = np.full((*slots.shape, choices, reply_tokens), NO_TOKEN, np.int32)
    for device, (its_slots, by_slot) in enumerate(zip(slots.tolist(), generations, strict=True)):
        rows = [row for row, slot in enumerate(its_slots) if slot in by_slot]
        found = [by_slot[its_slots[row]] for row in rows]
        numbers[0, device, rows] = [len(g.request.prompt) for g in found]
        numbers[1, device, rows] = [g.first_position for g in found]
        numbers[2, device, rows] = [g.max_tokens for g in found]
        temperatures[device, rows] = [g.temperature for g in found]
        seeds[device, rows, 0] = [g.request.seed for g in found]
        for row, generation in zip(rows, found, strict=True):
            if listed := generation.request.choices:
                table[device, row, : len(listed)] = _padded(listed, reply_tokens)
    prompt_lengths, first_positions, max_tokens = numbers
    return SamplingParams(
        slots=slots,
        prompt_lengths=prompt_lengths,
        first_positions=first_positions,
        max_tokens=max_tokens,
        temperatures=temperatures,
        seeds=seeds.view(np.uint32),
        choices=table if choices else None,
    )


@functools.lru_cache(maxsize=4096)
def _padded(choices: tuple[Ids, ...], width: int) -> npt.NDArray[np.int32]:
    return np.array([choice + (NO_TOKEN,) * (width - len(choice)) for choice in choices], np.int32)
