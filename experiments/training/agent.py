"""The policy as a player: a turn in, an action out."""

import dataclasses
import functools
from collections.abc import Sequence

from stepcredit.experiments.training.episodes import Episode, Step
from stepcredit.experiments.training.prompts import Prompter
from stepcredit.models import Decoder
from stepcredit.models.sampler import Request, Sampler
from stepcredit.models.tokenizer import Ids, Tokenizer

_KEY_TOKENS = 8  # A reply with no action is known by this many of its first tokens.


class _DoesNotFitError(Exception):
    """This turn cannot be played within the token limits."""


@dataclasses.dataclass(frozen=True)
class Agent:
    """Writes prompts, samples replies and reads the actions out of them."""

    prompter: Prompter
    tokenizer: Tokenizer
    sampler: Sampler
    key_by_first_tokens: bool = False

    def act(self, model: Decoder, episodes: Sequence[Episode], temperature: float) -> None:
        """Adds a step to each episode, or ends it with an error if its turn is too long."""
        asked = []
        for episode in episodes:
            try:
                asked.append((episode, *self._ask(episode)))
            except _DoesNotFitError as error:
                episode.fail(str(error))
        replies = self.sampler(model, [request for *_, request in asked], temperature)
        for (episode, prompt, dropped, request), reply in zip(asked, replies, strict=True):
            spoken = reply.tokens[: -1 if reply.tokens[-1] in self.tokenizer.stop_ids else None]
            text = self.tokenizer.decode(spoken)
            if request.choices and episode.turn.actions:
                command, valid = episode.turn.actions[request.choices.index(reply.tokens)], True
            else:
                command, valid = self.prompter.read(text)
            key = command
            if self.key_by_first_tokens or not command:
                key = self.tokenizer.decode(reply.tokens[:_KEY_TOKENS])
            episode.steps.append(
                Step(episode.turn, prompt, dropped, request, reply, text, command, key, valid)
            )

    def _ask(self, episode: Episode) -> tuple[str, int, Request]:
        """The prompt, the number of past turns dropped from it, and the request."""
        past = episode.past[max(0, len(episode.past) - self.prompter.history) :]
        for dropped in range(len(past) + 1):
            prompt = self.prompter.write(episode.task, past[dropped:], episode.turn)
            if len(ids := self.tokenizer.chat(prompt)) <= self.prompter.max_tokens:
                seed = episode.seed + len(episode.steps)
                return prompt, dropped, Request(ids, seed, self._choices(episode.turn.actions))
        raise _DoesNotFitError(
            f"the task and the observation alone take {len(ids)} tokens; raise prompt.max_tokens"
        )

    def _choices(self, actions: Sequence[str] | None) -> tuple[Ids, ...] | None:
        if not self.prompter.constrained:
            return None
        if not actions:
            raise ValueError(
                "the environment lists no admissible actions; set rollout.constrained=False"
            )
        choices = _spell(self.tokenizer, tuple(actions))
        if (longest := max(map(len, choices))) > self.sampler.max_tokens:
            raise _DoesNotFitError(f"an action takes {longest} tokens; raise rollout.reply_tokens")
        return choices


@functools.lru_cache(maxsize=4096)
def _spell(tokenizer: Tokenizer, actions: tuple[str, ...]) -> tuple[Ids, ...]:
    return tuple(tokenizer.encode(action) + tokenizer.stop_ids[:1] for action in actions)
