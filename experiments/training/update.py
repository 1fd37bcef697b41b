"""The policy update: sharded, jitted gradient passes and an optimiser step per mini-batch."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from stepcredit.experiments.training import optimizer
from stepcredit.experiments.training.batches import Example, micro_batches
from stepcredit.experiments.training.loss import Loss, Targets
from stepcredit.models import Decoder, packing, sharding
from stepcredit.models.logprobs import Distribution, token_log_probs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learner:
    """Turns examples into new weights. The last six fields are a config's `compute` keys."""

    loss: Loss
    adamw: optimizer.AdamW
    minibatch: int
    distribution: Distribution
    dtype: str
    mesh: Mesh
    rows: int
    row_tokens: int
    row_reply_tokens: int
    logit_chunk: int
    share_prefixes: bool
    remat: bool

    def update(
        self,
        policy: optimizer.Trainable,
        reference: Decoder | None,
        examples: Sequence[Example],
        seed: int,
    ) -> tuple[optimizer.Trainable, dict[str, float]]:
        """One epoch. `policy` is donated: use the one that is returned."""
        grads = optimizer.zeros_like(policy.weights, self.mesh)
        reports = []
        for indices in optimizer.minibatches(len(examples), self.minibatch, seed):
            minibatch = [examples[i] for i in indices]
            grads, report = self.gradient(policy.weights, reference, minibatch, grads)
            policy, norm, grads = self.adamw.step(policy, grads)
            reports.append(report | {"grad_norm": float(norm)})

        # Only in the first mini-batch are the weights still those that sampled.
        metrics = {"logprob_gap": reports[0].get("gap", math.nan) if reports else math.nan}
        taken = [report for report in reports if math.isfinite(report["grad_norm"])]
        for name in dict.fromkeys(["loss", *(name for report in taken for name in report)]):
            if name != "gap":
                total = sum(report.get(name, 0.0) for report in taken)
                metrics[f"train/{name}"] = total / len(taken) if taken else math.nan
        metrics["train/skipped_updates"] = len(reports) - len(taken)
        return policy, metrics

    def gradient(
        self, weights: Decoder, reference: Decoder | None, examples: Sequence[Example], grads: Any
    ) -> tuple[Any, dict[str, float]]:
        """Adds a mini-batch's gradient to `grads`, and reports the loss and its terms."""
        parts = []
        for batch in micro_batches(
            examples,
            rows=self.rows * self.mesh.shape["fsdp"],
            row_tokens=self.row_tokens,
            row_reads=self.row_reply_tokens,
            share_prefixes=self.share_prefixes,
        ):
            rows, targets = sharding.shard_rows(batch, self.mesh)
            grads, part = self.accumulate(weights, reference, rows, targets, grads)
            parts.append(part)
        parts = jax.device_get(parts)
        report = {name: float(sum(part[name] for part in parts)) for name in parts[0]}
        return grads, report | {"gap": float(np.max([part["gap"] for part in parts]))}

    @functools.partial(jax.jit, static_argnums=0, donate_argnames="grads")
    def accumulate(
        self,
        weights: Decoder,
        reference: Decoder | None,
        rows: packing.Rows,
        targets: Targets,
        grads: Any,
    ) -> tuple[Any, dict[str, jax.Array]]:
        """One micro-batch: the reference pass, the policy pass and its backward pass."""

        def score(model: Decoder) -> tuple[jax.Array, jax.Array]:
            hidden = rows.run(model, remat=self.remat).hidden
            return token_log_probs(
                model, hidden, targets.tokens, targets.allowed, self.distribution, self.logit_chunk
            )

        reference_log_probs = None if reference is None else score(reference)[0]

        def objective(weights: Decoder) -> tuple[jax.Array, dict[str, jax.Array]]:
            log_probs, entropy = score(weights.astype(self.dtype))
            terms = self.loss(log_probs, entropy, reference_log_probs, targets)
            gap = jnp.abs(log_probs - targets.old_log_probs)
            return terms["loss"], terms | {"gap": jnp.max(gap, where=targets.weight > 0, initial=0)}

        new_grads, terms = jax.grad(objective, has_aux=True)(weights)
        return sharding.constrain(optax.tree.add(grads, new_grads), self.mesh), terms
