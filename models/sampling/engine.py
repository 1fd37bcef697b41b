"""Continuous batching: a slot takes its next prompt while the other slots go on decoding.

Each `step` dispatches any prefill that is due and a short chunk of decode steps. It then reads the
results of the step before, so the devices always have work while the host does its own.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator

import jax
import numpy as np

from stepcredit.models import sharding
from stepcredit.models.attention.cached import kv_cache
from stepcredit.models.decoder import Decoder
from stepcredit.models.logprobs import NO_TOKEN
from stepcredit.models.packing import bucket
from stepcredit.models.sampling import programs
from stepcredit.models.sampling.prefill import PrefillQueue
from stepcredit.models.sampling.runner import Dispatched, ModelRunner
from stepcredit.models.sampling.sampler import Reply, Request
from stepcredit.models.sampling.shapes import Shapes
from stepcredit.models.sampling.slots import Generation, padded_choice_count

# A prefill runs at a prompt's deadline, or once the waiting tokens would fill this share of its
# rows. Some of those tokens may then be copied from another slot, which leaves the rows emptier.
_MIN_FILL = 0.85
# The decode steps until a prompt's deadline, by its slot's lead in turns over the busy slot that
# has had the fewest. A rollout lasts as long as its slowest slot, so it is the leaders that wait.
_MAX_WAIT_BY_LEAD = (8, 20, 32, 44, 56)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    """How a sampler is laid out.

    Attributes:
        placement: Slots are split over `fsdp`, and heads over `tensor`. Where the mesh spans
            several hosts, all must make the same calls.
        kernel: The attention over the KV cache.
        slots: On all the devices together.
        max_prompt_tokens: The longest prompt.
        max_tokens: The longest reply.
        decode_chunk: The decode steps in one dispatch.
        prefill_tokens: In one prefill on all the devices together, or None for the default.
        share_prefixes: Whether tokens that the cache holds already are used again.
        layers: The hidden states that each reply carries.
        precompile: Whether every prefill and decode shape is compiled when a cache is allocated,
            so that compiling never stalls a run later.
    """

    placement: sharding.Placement
    kernel: kv_cache.Kernel
    slots: int
    max_prompt_tokens: int
    max_tokens: int
    decode_chunk: int = 4
    prefill_tokens: int | None = None
    share_prefixes: bool = True
    layers: tuple[int, ...] = ()
    precompile: bool = False

    @property
    def options(self) -> programs.Options:
        return programs.Options(self.placement, self.kernel, self.layers)

    def shapes(self, longest_prompt: int, platform: str) -> Shapes:
        """The shapes for such a prompt. They leave room for prompts to double."""
        devices = self.placement.mesh.shape["fsdp"]
        room = min(bucket(2 * longest_prompt, 64), self.max_prompt_tokens)
        return Shapes(
            devices=devices,
            slots=-(-self.slots // devices),
            prompt_tokens=room,
            reply_tokens=self.max_tokens,
            prefill_tokens=self.prefill_tokens,
            platform=platform,
        )


class ContinuousBatchingSampler:
    """A `Sampler`. Slots are assigned to the devices round-robin.

    A group's episodes start in consecutive slots, and have prompts of much the same length.
    Spreading them balances the load, so that few devices run empty prefill rows beside a busy one.

    Attributes:
        automaton: From `stop_automaton`. Its width is the number of real tokens.
    """

    def __init__(self, settings: SamplerSettings, automaton: jax.Array) -> None:
        self.settings = settings
        self.automaton = automaton
        self.work: Counter[str] = Counter()
        self._devices = settings.placement.mesh.shape["fsdp"]
        self._compiled: set[tuple[Shapes, int]] = set()
        self.set_weights(None)

    @property
    def slots(self) -> int:
        return self.settings.slots

    @property
    def placement(self) -> sharding.Placement:
        return self.settings.placement

    def set_weights(self, model: Decoder | None) -> None:
        self._runner: ModelRunner | None = None
        options = self.settings.options
        self._weights = None if model is None else programs.Weights.of(model, options)
        self._queues: list[PrefillQueue] = []
        self._generations: list[dict[int, Generation]] = [{} for _ in range(self._devices)]
        self._submitted: list[tuple[int, int]] = []  # (device, slot), not yet in a queue.
        self._in_flight: list[Dispatched] = []
        self._choices = 0
        self._turns: Counter[int] = Counter()  # The requests that each slot has had.
        self._clock = 0  # The decode steps dispatched so far.

    def submit(self, slot: int, request: Request, temperature: float) -> None:
        local, device = divmod(slot, self._devices)
        if not 0 <= slot < self.slots or local in self._generations[device]:
            raise ValueError(f"slot {slot} is not a free slot")
        if not 0 < len(request.prompt) <= self.settings.max_prompt_tokens:
            raise ValueError(f"a slot cannot hold a prompt of {len(request.prompt)} tokens")
        constrained = request.choices is not None
        if request.choices == () or (any(self._generations) and constrained != bool(self._choices)):
            raise ValueError("constrained decoding needs at least one choice for every request")
        limit = min(request.max_tokens or self.settings.max_tokens, self.settings.max_tokens)
        if request.choices:
            limit = min(limit, max(map(len, request.choices)))
        self._choices = constrained * max(
            self._choices, padded_choice_count(len(request.choices or ()))
        )
        self._turns[slot] += 1
        self._generations[device][local] = Generation(
            request, temperature, limit, self._turns[slot]
        )
        self._submitted.append((device, local))
        self.work["tokens"] += len(request.prompt)

    def step(self) -> dict[int, Reply]:
        self._admit()
        earlier = self._in_flight
        self._in_flight = [*self._prefill(), *self._decode()]
        if not earlier and not self._decoding():  # No work can overlap, so read the results now.
            earlier, self._in_flight = self._in_flight, []
        return dict(reply for dispatched in earlier for reply in self._read(dispatched))

    def _admit(self) -> None:
        """Queues the submitted prompts. If one needs a larger cache, all wait for that."""
        prompts = [self._generations[d][slot].request.prompt for d, slot in self._submitted]
        if not prompts:
            return
        longest = max(map(len, prompts))
        if self._runner is None or longest > self._runner.shapes.prompt_tokens:
            if sum(map(len, self._generations)) > len(prompts):
                return  # The old cache is still in use.
            self._allocate(longest)
        fewest_turns = min(g.turn for by_slot in self._generations for g in by_slot.values())
        for (device, slot), prompt in zip(self._submitted, prompts, strict=True):
            lead = self._generations[device][slot].turn - fewest_turns
            max_wait = _MAX_WAIT_BY_LEAD[min(lead, len(_MAX_WAIT_BY_LEAD) - 1)]
            self._queues[device].add(slot, prompt, deadline=self._clock + max_wait)
        self._submitted.clear()

    def _allocate(self, longest_prompt: int) -> None:
        if self._weights is None:
            raise RuntimeError("the sampler has no weights")
        settings = self.settings
        shapes = settings.shapes(longest_prompt, settings.placement.mesh.devices.flat[0].platform)
        self._runner = None  # Two caches need not fit.
        self._runner = ModelRunner(self._weights, self.automaton, settings.options, shapes)
        self._queues = [
            PrefillQueue(shapes.slots, shapes.capacity, share_prefixes=settings.share_prefixes)
            for _ in range(self._devices)
        ]
        if settings.precompile and (shapes, self._choices) not in self._compiled:
            self._compiled.add((shapes, self._choices))
            self._runner.precompile(settings.decode_chunk, self._choices)

    def _decoding(self) -> int:
        """How many replies may need more steps, as far as the host knows."""
        return sum(g.may_be_decoding for by_slot in self._generations for g in by_slot.values())

    def _worth_prefilling(self, row_tokens: int) -> bool:
        tokens = sum(min(queue.backlog(), row_tokens) for queue in self._queues)
        return tokens >= _MIN_FILL * row_tokens * self._devices or any(
            queue.deadline_reached(self._clock) for queue in self._queues
        )

    def _prefill(self) -> Iterator[Dispatched]:
        """Dispatches rows while that is worthwhile, or all of them if nothing else would run."""
        idle = not self._decoding()
        while any(queue.waiting for queue in self._queues):
            assert self._runner is not None
            shapes = self._runner.shapes.prefill_rows
            if not idle and not self._worth_prefilling(shapes[-1].tokens):
                return
            plans = [queue.take_row(shapes[-1]) for queue in self._queues]
            shape = next(shape for shape in shapes if all(plan.fits(shape) for plan in plans))
            for plan, by_slot in zip(plans, self._generations, strict=True):
                self.work["computed"] += plan.tokens
                for piece in plan.pieces:
                    by_slot[piece.slot].dispatched = int(piece.stop == len(piece.prompt))
            self.work["prefill_tokens"] += shape.tokens * self._devices
            yield self._runner.prefill(plans, shape, self._generations, self._choices)

    def _decode(self) -> Iterator[Dispatched]:
        running = [
            {slot: g for slot, g in by_slot.items() if g.may_be_decoding}
            for by_slot in self._generations
        ]
        if not any(running):
            return
        assert self._runner is not None
        most, steps = max(map(len, running)), self.settings.decode_chunk
        batch = next(size for size in self._runner.shapes.decode_batches if size >= most)
        for by_slot in running:
            for generation in by_slot.values():
                generation.dispatched += steps
        self._clock += steps
        yield self._runner.decode(batch, steps, running, self._choices)

    def _read(self, dispatched: Dispatched) -> Iterator[tuple[int, Reply]]:
        """Waits for a program's tokens, and gives the replies that they end."""
        tokens, log_probs, entropy, stopped = (
            np.moveaxis(np.asarray(x), 0, 2) for x in dispatched.drawn
        )
        counts = np.sum(tokens != NO_TOKEN, axis=2)
        self.work["sampled"] += int(counts.sum())
        if dispatched.prompt_states is None:
            self.work["decode_steps"] += int(counts.max())
        else:
            states = np.asarray(dispatched.prompt_states)
        for device, row in np.argwhere(counts).tolist():
            slot, count = int(dispatched.slots[device, row]), int(counts[device, row])
            generation = self._generations[device][slot]
            if not generation.tokens:
                generation.states = states[device, row].copy()
            generation.tokens += tokens[device, row, :count].tolist()
            generation.log_probs += log_probs[device, row, :count].tolist()
            generation.entropy += entropy[device, row, :count].tolist()
            has_stopped = bool(stopped[device, row, count - 1])
            if has_stopped or len(generation.tokens) == generation.max_tokens:
                del self._generations[device][slot]
                self._queues[device].note_decoded(slot, generation.tokens[:-1])
                yield slot * self._devices + device, generation.reply(stopped=has_stopped)
