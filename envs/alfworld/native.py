"""Our own engine: it plays `game.tw-pddl` files as upstream does, in pure Python."""

import collections
import functools
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

from stepcredit.envs.alfworld import pddl
from stepcredit.envs.alfworld.facts import EMPTY, Facts, Query, Row, Unsupported
from stepcredit.envs.alfworld.grammar import Grammar
from stepcredit.envs.alfworld.planner import Planner
from stepcredit.envs.alfworld.rules import Rule, rules_of

REJECTED = "Nothing happens."

Menu: TypeAlias = dict[str, list[Row]]  # From a command to the arguments that it can mean.


class Game:
    """What a game file says. It never changes, so episodes share it."""

    def __init__(self, content: bytes) -> None:
        file = json.loads(content)
        self.domain = pddl.read_domain(file["pddl_domain"])
        self.problem = pddl.read_problem(file["pddl_problem"], self.domain)
        self.names = _names(self.problem.types)
        self.rules = rules_of(self.domain)
        self.goal = [Query(clause, fluents=self.domain.fluents) for clause in self.problem.goal]
        grammar = Grammar(file["grammar"], self.domain, self.problem.types, self.names)
        self.intro = grammar.writer("#intro#", {})(self.problem.facts, ())
        self.command, self.feedback = {}, {}
        for action in self.domain.actions:
            fields = grammar.actions.get(action.name, {})
            if fields.keys() != {"template", "feedback"}:
                raise Unsupported(f"the action `{action.name}` without a template and a feedback")
            self.command[action] = grammar.command(fields["template"], action.parameters)
            self.feedback[action] = grammar.writer(fields["feedback"], action.parameters)

    def menu(self, rule: Rule, facts: Facts) -> Menu:
        """The admissible commands of one action."""
        menu: Menu = {}
        write = self.command[rule.action]
        for arguments in rule.admissible(facts):
            menu.setdefault(write(facts, arguments), []).append(arguments)
        return menu


# The episodes of a group play the same game.
cached_game = functools.lru_cache(maxsize=32)(Game)


def load(path: Path) -> Game:
    try:
        return cached_game(path.read_bytes())
    except Unsupported as error:
        raise _refusal(path, error) from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not an ALFWorld game ({error!r}); download it again"
        ) from error


class Native:
    """Plays one episode at a time."""

    def reset(self, path: Path) -> str:
        self._path, self._game = path, load(path)
        self._facts = self._game.problem.facts
        self._menus = {rule: self._game.menu(rule, self._facts) for rule in self._game.rules}
        return self._game.intro

    def step(self, command: str) -> str:
        command = command.strip()
        meanings = [(r, row) for r, menu in self._menus.items() for row in menu.get(command, ())]
        if not meanings:
            return REJECTED
        results = []
        for rule, arguments in meanings:
            changes = rule.changes(self._facts, arguments)
            facts = {**self._facts, **changes}
            reply = self._game.feedback[rule.action](facts, arguments)
            results.append((reply, {name: relation.rows for name, relation in changes.items()}))
        if any(result != results[0] for result in results):
            raise _refusal(self._path, Unsupported(f"the ambiguous command `{command}`"))
        self._facts = facts
        for rule in self._game.rules:
            if not rule.reads.isdisjoint(changes):
                self._menus[rule] = self._game.menu(rule, facts)
        return reply

    def commands(self) -> Sequence[str]:
        return sorted(set().union(*self._menus.values()))

    def won(self) -> bool:
        return any(query.answers(self._facts) for query in self._game.goal)

    def facts(self, predicate: str) -> Iterable[Row]:
        name = self._game.names.__getitem__
        return [tuple(map(name, row)) for row in self._facts.get(predicate, EMPTY).rows]

    def solve(self) -> Sequence[str]:
        steps = _planner(self._game).plan(self._facts) or ()
        return [self._game.command[step.action](self._facts, step.arguments) for step in steps]


@functools.lru_cache(maxsize=1)
def _planner(game: Game) -> Planner:
    return Planner(game.domain, game.problem)


def _refusal(path: Path, error: Unsupported) -> ValueError:
    return ValueError(
        f"{path}: the native engine does not support {error}\n"
        "Set env.options.engine=textworld to play it with the alfworld package."
    )


def _names(objects: Iterable[str]) -> dict[str, str]:
    """What the player calls each object: `mug_bar_<position>` becomes `mug 2`.

    The objects of a kind are numbered in reverse order of their identifiers.
    """
    counts: collections.Counter[str] = collections.Counter()
    names = {}
    for identifier in sorted(objects, reverse=True):
        kind, has_position, _ = identifier.partition("_bar_")
        if has_position:
            kind += "basin" * ("basin" in identifier)
            counts[kind] += 1
        for word, sign in (("minus", "-"), ("plus", "+"), ("dot", "."), ("comma", ",")):
            kind = kind.replace(f"_{word}_", sign)
        names[identifier] = f"{kind} {counts[kind] if has_position else ''}"
    return names
