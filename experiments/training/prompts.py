"""What the policy is shown, and how its reply is read."""

import dataclasses
import re
import string
from collections.abc import Sequence

from stepcredit import envs

THINK_END, ACTION_END = "</think>", "</action>"
_ACTION = re.compile(r"<action>((?:(?!<action>).)*?)</action>", re.DOTALL)
_FIELDS = ("format", "task", "history", "observation", "actions")

_THINK_THEN_ACT = (
    "First reason about your situation between <think> and </think>. "
    "Then write exactly one action between <action> and </action>."
)
_ACT = "Write exactly one action between <action> and </action>."
_CHOOSE = "Reply with one of the possible actions and nothing else."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompter:
    """The `prompt` section of a config, and whether decoding is constrained."""

    template: str
    history: int
    max_tokens: int
    think: bool
    constrained: bool

    def __post_init__(self) -> None:
        fields = {part[1] for part in string.Formatter().parse(self.template)} - {None}
        if unknown := fields.difference(_FIELDS):
            raise ValueError(
                f"prompt.template has the field {{{unknown.pop()}}}; use only {', '.join(_FIELDS)}"
            )

    def write(self, task: envs.Task, past: Sequence[tuple[str, str]], turn: envs.Turn) -> str:
        """The user message, given the past (observation, action) pairs to show."""
        return self.template.format(
            format=_CHOOSE if self.constrained else _THINK_THEN_ACT if self.think else _ACT,
            task=task.instruction,
            history="".join(f"\nEarlier you saw: {seen}\nYou did: {did}\n" for seen, did in past),
            observation=turn.observation,
            actions=f"Possible actions: {'; '.join(turn.actions)}" if turn.actions else "",
        ).strip()

    def read(self, reply: str) -> tuple[str, bool]:
        """The body of a free-form reply's action tag (or ""), and whether it is well formed."""
        # Only the closing tag is required, because some chat templates write the opening one.
        _, reasoned, rest = reply.partition(THINK_END)
        tag = _ACTION.search(rest if reasoned else reply)
        action = tag[1].strip() if tag else ""
        return action, bool(action and (reasoned or not self.think))
