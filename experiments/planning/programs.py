"""The trainer's jitted functions, with arguments of the largest shapes that a config allows.

Nothing here holds an array of a model's size: an argument is a shape, a dtype and a sharding.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.stages import Traced
from ml_collections import ConfigDict

from stepcredit import credit
from stepcredit.experiments.play.prompts import Prompter
from stepcredit.experiments.signals import fingerprints
from stepcredit.experiments.signals.advantages import Method
from stepcredit.experiments.signals.probes import Prober
from stepcredit.experiments.training import assembly, batches, optimizer, policy
from stepcredit.experiments.training.update import Learner
from stepcredit.models import Architecture, Decoder, lora, packing, sampler, sharding
from stepcredit.models.logprobs import Distribution
from stepcredit.models.stopping import stop_automaton

_CHOICES = 256  # No config bounds the admissible actions of constrained decoding.


@dataclasses.dataclass(frozen=True)
class Phase:
    """A moment of a run at which memory may peak.

    Attributes:
        name: What the trainer is doing.
        held: The arrays that exist then, beside `Run.state`.
        program: What runs then, or None for a user's estimator that is not compiled.
    """

    name: str
    held: Any
    program: Traced | None


@dataclasses.dataclass(frozen=True)
class Run:
    """A training run in outline. Its mesh may be abstract."""

    config: ConfigDict
    arch: Architecture
    mesh: Any
    hosts: int = 1

    def phases(self) -> Iterator[Phase]:
        yield from self._gather()
        yield from self._sampling()
        yield from self._signals()
        yield from self._credit()
        yield from self._update()

    @property
    def state(self) -> tuple[optimizer.Trainable, Decoder | None]:
        """What stays on the whole mesh from start to end."""
        return self.trained, self._initial

    @functools.cached_property
    def trained(self) -> optimizer.Trainable:
        def start() -> optimizer.Trainable:
            weights: policy.Weights = self._model()
            if (rank := self.config.lora.rank) is not None:
                key = jax.random.key(0)
                weights = lora.create(self._model(), rank, self.config.lora.alpha, key)
            return optimizer.start(weights, sharding.make_mesh(1))  # It is placed below.

        trained: optimizer.Trainable = self._on_mesh(jax.eval_shape(start))
        return trained

    @property
    def actor_copy(self) -> Decoder | None:
        """The sampler's weights, unless they are the state's own arrays."""
        as_it_is = self.config.lora.rank is not None or self.config.model.dtype == "float32"
        return None if as_it_is and self.mesh.shape["fsdp"] == 1 else self._actor

    @property
    def sample_batch(self) -> int:
        """The most requests that are decoded together."""
        rollout = self.config.rollout
        episodes = rollout.groups * rollout.group_size
        return int(min(self.config.compute.sample_batch, episodes))

    @property
    def attention(self) -> str:
        return assembly.attention_back_end(self.config, "tpu")

    def _model(self) -> Decoder:
        return Decoder(self.arch, nnx.Rngs(0))

    def _on_mesh(self, tree: Any) -> Any:
        return _placed(tree, sharding.weight_shardings(tree, self.mesh))

    @functools.cached_property
    def _method(self) -> Method:
        return Method.from_config(self.config)

    @functools.cached_property
    def _initial(self) -> Decoder | None:
        if self.config.lora.rank is None and not self.config.loss.kl:
            return None
        shapes = jax.eval_shape(lambda: self._model().astype(self.config.model.dtype))
        initial: Decoder = self._on_mesh(shapes)
        return initial

    @functools.cached_property
    def _actor(self) -> Any:
        assemble = functools.partial(policy.assemble, dtype=self.config.model.dtype)
        shapes = jax.eval_shape(assemble, self.trained.weights, self._initial)
        return _placed(shapes, sharding.sampling_shardings(shapes, self.mesh))

    @property
    def _embeds(self) -> bool:
        return self._method.needs("embedding") and self.config.fingerprint.source != "lexical"

    @property
    def _reply_layers(self) -> tuple[int, ...]:
        """The hidden states that the sampler keeps, for a critic and for fingerprints."""
        layers = [-1] if self._method.needs("value") else []
        if self._embeds and self.config.fingerprint.source == "prompt":
            layers.append(self.config.fingerprint.layer)
        return tuple(map(self.arch.layer_index, layers))

    def _gather(self) -> Iterator[Phase]:
        """The trained weights are cast where they are, and then gathered into the actor."""
        if self.mesh.shape["fsdp"] > 1:
            dtype = self.config.model.dtype
            cast = jax.tree.map(lambda x: x.update(dtype=dtype), self.trained.weights)
            program = sharding._gather.trace(self._on_mesh(self._actor), self.mesh)
            yield Phase("gather", None if dtype == "float32" else cast, program)

    def _sampling(self) -> Iterator[Phase]:
        config, actor, room = self.config, self._actor, self.config.rollout.reply_tokens
        stops = Prompter(**config.prompt, constrained=config.rollout.constrained).stops
        states = len(stop_automaton([], [], *stops))
        automaton = _split(_array(states, self.arch.vocab_size), (), self.mesh)
        host = sampler.Sampler(
            mesh=self.mesh,
            automaton=automaton,
            max_tokens=room,
            max_batch=config.compute.sample_batch,
            attention=self.attention,
        )
        size, where = host._rows(self.sample_batch), host.placement
        rows = functools.partial(_split, axes=sharding.ROWS, mesh=self.mesh)

        def placed(out: Any) -> Any:
            return rows(out)._replace(cache=_split(out.cache, sharding.CACHE, self.mesh))

        width = sampler.bucket(config.prompt.max_tokens, 32)
        ids, index = rows((_array(size, width), _array(size)))
        prefill = sampler.prefill.trace(actor, ids, index, self._reply_layers, where)
        yield Phase("prefill", self.actor_copy, prefill)

        prompts = placed(prefill.out_info[0])
        spread = sampler.spread.trace(prompts, index, room, where)
        yield Phase("spread", (self.actor_copy, prompts), spread)

        requests = placed(spread.out_info)
        choices = _array(size, _CHOICES, room) if config.rollout.constrained else None
        decode = sampler.decode.trace(
            actor,
            requests,
            *rows((_array(size, 2, dtype=np.uint32), _array(size, dtype=bool), choices)),
            automaton,
            distribution=Distribution(self.arch.vocab_size, config.rollout.temperature),
            greedy=False,
            max_tokens=room,
            placement=where,
        )
        yield Phase("decode", (self.actor_copy, requests), decode)

    def _signals(self) -> Iterator[Phase]:
        config, where = self.config, sharding.Placement(self.mesh, self.attention)
        layout = assembly.row_layout(config, self.mesh)

        def batch(layout: packing.Layout) -> Any:
            return _split(next(layout.pack([(0,)], [1])), sharding.ROWS, self.mesh)

        if self._embeds and config.fingerprint.source == "observation":
            tokens = fingerprints._MAX_TOKENS
            reads = tokens // fingerprints._TOKENS_PER_READ
            rows = batch(dataclasses.replace(layout, row_tokens=tokens, row_reads=reads))
            layers = (self.arch.layer_index(config.fingerprint.layer),)
            program = fingerprints.states.trace(self._actor, rows, layers, where)
            yield Phase("fingerprints", self.actor_copy, program)
        if self._method.needs("info_gain"):
            prober = Prober(
                lead_in=config.probe.lead_in,
                measure=config.probe.measure,
                distribution=Distribution(self.arch.vocab_size),
                placement=where,
                layout=layout,
                logit_chunk=config.compute.logit_chunk,
            )
            rows = batch(layout)
            program = Prober.score.trace(prober, self._actor, rows, rows.reads)
            yield Phase("probes", self.actor_copy, program)

    def _credit(self) -> Iterator[Phase]:
        """Every episode runs to the horizon, and no two steps are alike."""
        config, method = self.config, self._method
        shape = (config.rollout.groups, config.rollout.group_size, config.env.horizon)
        group, episode, step = np.indices(shape).reshape(3, -1)
        distinct = np.arange(1, len(step) + 1)
        steps = {"group": group, "episode": episode, "step": step, "reward": distinct}
        fields = method.estimator.needs(method.options)
        steps |= dict.fromkeys(fields, distinct)
        if "embedding" in fields:
            width = self.arch.width if self._embeds else credit.lexical_fingerprints(["a"]).shape[1]
            steps["embedding"] = np.repeat(distinct[:, None].astype(np.float32), width, axis=1)
        options = {k: v for k, v in method.options.items() if k != "similarity"}
        rollouts = _split(credit.Rollouts.from_steps(steps, fields), (), self.mesh)
        try:
            program = jax.jit(functools.partial(method.estimator, **options)).trace(rollouts)
        except (TypeError, IndexError, ValueError):
            if method.name in credit.ESTIMATORS:
                raise
            program = None  # A user's plain function need not be traceable.
        yield Phase("credit", rollouts, program)

    def _update(self) -> Iterator[Phase]:
        learner = assembly.make_learner(
            self.config, self._method, self.mesh, self.attention, self.arch.vocab_size
        )
        choices = tuple((i,) for i in range(_CHOICES)) if self.config.rollout.constrained else None
        nothing = np.zeros(1, np.float32)
        example = batches.Example(
            sampler.Request((0,), 0, choices), sampler.Reply((0,), nothing, False, nothing), 0.0
        )
        batch = next(batches.micro_batches([example], learner.layout))
        rows, targets = _split(batch, sharding.ROWS, self.mesh)
        weights = grads = self.trained.weights
        arguments = (learner, weights, self._initial, rows, targets)
        if learner.rescore:
            yield Phase("rescore", None, Learner.log_probs.trace(*arguments))
        yield Phase("gradient", grads, Learner.accumulate.trace(*arguments, grads))
        step = optimizer.AdamW.step.trace(learner.adamw, self.trained, grads)
        yield Phase("optimizer", grads, step)


def _array(*shape: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _placed(tree: Any, shardings: Any) -> Any:
    def outline(x: Any, where: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=where)

    return jax.tree.map(outline, tree, shardings)


def _split(tree: Any, axes: sharding.Axes, mesh: Any) -> Any:
    return _placed(tree, jax.tree.map(lambda x: sharding.layout(x.shape, axes, mesh), tree))
