"""The state of a run, and the phases of an iteration that act on it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stepcredit import credit, envs, models
from stepcredit.experiments.storage.checkpoints import Checkpoints
from stepcredit.experiments.training import advantages, assembly, critic, fingerprints, optimizer
from stepcredit.experiments.training.advantages import Method, Record
from stepcredit.experiments.training.batches import Example
from stepcredit.experiments.training.episodes import Step
from stepcredit.experiments.training.fingerprints import Floats
from stepcredit.experiments.training.loss import Loss
from stepcredit.experiments.training.tasks import seed_of
from stepcredit.experiments.training.update import Learner
from stepcredit.models.logprobs import Distribution

# The hidden states that each reply carries, in this order.
_VALUE_STATE, _FINGERPRINT_STATE = 0, 1


class Trainer:
    """The policy, the reference, the critic if there is one, and their optimisers."""

    def __init__(self, plan: assembly.Plan, method: Method, pool: envs.Pool, folder: Path) -> None:
        self.config, self.mesh, self.method = plan.config, plan.mesh, method
        config, mesh = plan.config, plan.mesh
        embeds = method.needs("embedding") and config.fingerprint.source != "lexical"
        self.arena = assembly.make_arena(
            plan, pool, folder, [-1, *[config.fingerprint.layer] * embeds]
        )

        self.policy = optimizer.start(models.load(folder, "float32", mesh=mesh), mesh)
        # Always from the initial checkpoint, so a resumed run keeps its reference.
        self.reference = (
            models.load(folder, config.model.dtype, mesh=mesh) if config.loss.kl else None
        )
        self._width = self.policy.weights.architecture.width

        settings = config.optimizer.to_dict()
        minibatch = settings.pop("minibatch")
        adamw = optimizer.AdamW(**settings, mesh=mesh)
        compute = config.compute.to_dict()
        del compute["sample_batch"]
        self.learner = Learner(
            loss=Loss(**{**config.loss, "ratio": config.loss.ratio or method.estimator.ratio}),
            adamw=adamw,
            minibatch=minibatch,
            distribution=Distribution(self.arena.agent.tokenizer.size, config.rollout.temperature),
            dtype=config.model.dtype,
            mesh=mesh,
            **compute,
        )
        self.critic = critic.Critic(
            adamw=dataclasses.replace(adamw, learning_rate=config.critic.learning_rate),
            minibatch=minibatch,
            clip=config.critic.clip,
        )
        self.head = critic.start(self._width, config.seed, mesh) if method.needs("value") else None

    def actor(self) -> models.Decoder:
        """The current policy in the compute dtype. It is valid until the next update."""
        model: models.Decoder = self.policy.weights.astype(self.config.model.dtype)
        return model

    def annotate(self, records: Sequence[Record], steps: Sequence[Step | None]) -> Floats | None:
        """Adds what the estimator needs to the records, and returns the distinct fingerprints."""
        if self.head is not None:
            states = advantages.prompt_states(steps, _VALUE_STATE, self._width)
            for record, value in zip(
                records, critic.values(self.head.weights, states), strict=True
            ):
                record["value"] = float(value)
        if not self.method.needs("embedding"):
            return None
        if self.config.fingerprint.source == "prompt":
            states = advantages.prompt_states(steps, _FINGERPRINT_STATE, self._width)
            prompts = [step and step.prompt for step in steps]
            state_of = dict(zip(prompts, states, strict=True))
            return advantages.attach_fingerprints(
                records, prompts, lambda distinct: np.stack([state_of[p] for p in distinct])
            )
        texts = [record["observation"] for record in records]
        return advantages.attach_fingerprints(records, texts, self._embed)

    def update(
        self, steps: Sequence[Step | None], result: credit.Credit, iteration: int
    ) -> dict[str, float]:
        seed = seed_of(self.config.seed, "update", iteration)
        columns = zip(steps, result.advantage.tolist(), result.clip_scale.tolist(), strict=True)
        examples = [Example(s.request, s.reply, a, scale) for s, a, scale in columns if s]
        self.policy, metrics = self.learner.update(self.policy, self.reference, examples, seed)
        if self.head is not None:
            if "return" not in result.parts:
                raise ValueError(
                    f"{self.method.name} needs values, so its Credit must have the critic's target "
                    "in parts['return']"
                )
            used = np.array([step is not None for step in steps])
            states = advantages.prompt_states(steps, _VALUE_STATE, self._width)[used]
            returns = np.asarray(result.parts["return"])[used]
            self.head, fitted = self.critic.update(self.head, states, returns, seed)
            metrics |= fitted
        return metrics

    def state(self) -> dict[str, Any]:
        """All that a checkpoint holds."""
        items = {"weights": self.policy.weights, "optimizer": self.policy.moments}
        return items if self.head is None else {**items, "critic": self.head}

    def restore(self, checkpoints: Checkpoints) -> None:
        items = checkpoints.restore(self.state())
        self.policy = optimizer.Trainable(items["weights"], items["optimizer"])
        self.head = items.get("critic")

    def _embed(self, texts: list[str]) -> Floats:
        if self.config.fingerprint.source == "lexical":
            return credit.lexical_fingerprints(texts)
        tokenizer, layers = self.arena.agent.tokenizer, [self.config.fingerprint.layer]
        rows = self.config.compute.rows
        return np.asarray(
            fingerprints.from_model(self.actor(), tokenizer, texts, layers, self.mesh, rows)[0]
        )
