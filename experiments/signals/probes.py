"""Information gains: how much likelier each tool result makes the gold answer, to the policy.

A probe is a turn's context, a lead-in and the gold answer. An episode's probes branch from one
pass over its transcript, because packing computes a shared prefix once.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
import numpy.typing as npt

from stepcredit import envs
from stepcredit.experiments.play.agent import Agent
from stepcredit.experiments.play.episodes import Episode
from stepcredit.models import Decoder, packing, sharding
from stepcredit.models.logprobs import Distribution, token_log_probs
from stepcredit.models.tokenizer import Ids


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prober:
    """The `probe` section of a config, and the layout of its rows."""

    lead_in: Ids
    measure: str
    distribution: Distribution
    placement: sharding.Placement
    layout: packing.Layout
    logit_chunk: int

    def gains(
        self, model: Decoder, agent: Agent, episodes: Sequence[Episode]
    ) -> list[list[float | None]]:
        """For each step, the change from the probe before it to the probe after its result.

        The first probe sees the question alone. A step that ends its episode has no result.
        """
        room = agent.sampler.max_tokens - len(self.lead_in)  # A probe takes the place of a reply.
        contexts = [_contexts(agent, episode) for episode in episodes]
        probes = [
            (context, agent.tokenizer.encode(episode.task.answers[0])[:room])
            for episode, seen in zip(episodes, contexts, strict=True)
            for context in seen
        ]
        scores = self.mean_log_probs(model, probes)
        if self.measure == "probability":
            scores = np.exp(scores)
        by_episode = np.split(scores, np.cumsum([len(seen) for seen in contexts]))
        return [
            [*np.diff(found).tolist(), None][: len(episode.steps)]
            if len(found)
            else [None] * len(episode.steps)
            for episode, found in zip(episodes, by_episode, strict=False)
        ]

    def mean_log_probs(
        self, model: Decoder, probes: Sequence[tuple[Ids, Ids]]
    ) -> npt.NDArray[np.float64]:
        """The mean log-probability of each (context, answer) pair's answer tokens.

        Equal probes are scored once, so that rounding cannot break a tie between them.
        """
        distinct = list(dict.fromkeys(probes))
        lengths = [len(answer) for _, answer in distinct]
        tokens = np.array([token for _, answer in distinct for token in answer], np.int32)
        sequences = [context + self.lead_in + answer[:-1] for context, answer in distinct]
        found = np.zeros(len(tokens))
        for rows in self.layout.pack(sequences, lengths):
            batch = sharding.shard_rows((rows, tokens[rows.reads]), self.placement.mesh)
            used = rows.reads != packing.NO_READ
            found[rows.reads[used]] = np.asarray(self.score(model, *batch))[used]
        parts = np.split(found, np.cumsum(lengths))
        means = {probe: part.mean() for probe, part in zip(distinct, parts, strict=False)}
        return np.array([means[probe] for probe in probes])

    @functools.partial(jax.jit, static_argnums=0)
    def score(self, model: Decoder, rows: packing.Rows, tokens: jax.Array) -> jax.Array:
        hidden = rows.run(model, self.placement).hidden
        return token_log_probs(model, hidden, tokens, None, self.distribution, self.logit_chunk)[0]


def _contexts(agent: Agent, episode: Episode) -> list[Ids]:
    """What the policy saw at each step, and what it would have seen next if it ran out of turns."""
    contexts = [step.request.prompt for step in episode.steps]
    if episode.outcome == envs.Outcome.TRUNCATED and (last := agent.next_prompt(episode)):
        contexts.append(last)
    return contexts if len(contexts) > 1 and not episode.error else []
