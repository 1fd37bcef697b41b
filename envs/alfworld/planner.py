"""Finds short winning plans from a game's own rules.

A room has too many states to search. But were no fact ever undone, it would be easy to see how
soonest to reach each one, and tracing that back from the goal names the few facts that matter. For
each way to meet the goal (which apple, which table), breadth-first search over those facts alone
finds a real plan, and the shortest wins. Effects under `when` are never counted on.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from stepcredit.envs.alfworld.facts import EMPTY, Clause, Facts, Literal, Query, Row
from stepcredit.envs.alfworld.pddl import Action, Domain, Problem

# Literals without variables, by number: 2n says that fact n is false, and 2n + 1 that it is true.
Literals: TypeAlias = frozenset[int]


class Step(NamedTuple):
    action: Action
    arguments: Row
    needs: Literals
    makes: Literals


class Planner:
    """Plans for one problem, from any of its states."""

    def __init__(self, domain: Domain, problem: Problem) -> None:
        self._domain, self._problem = domain, problem
        self._numbers: dict[tuple[str, Row], int] = {}
        goals = (needs for clause in problem.goal for _, needs, _ in self._ground(clause))
        self._goals = list(dict.fromkeys(goals))
        self._steps = [
            Step(action, *grounded)
            for action in _relevant(domain, problem.goal)
            for clause in action.precondition
            for grounded in self._ground(clause, action)
        ]

    def plan(self, facts: Facts) -> list[Step] | None:
        """Steps that lead from `facts` to the goal, or None if it finds none."""
        state = frozenset(
            2 * number + (row in facts.get(predicate, EMPTY).rows)
            for (predicate, row), number in self._numbers.items()
        )
        causes = _causes(state, self._steps)
        best = None
        for goal in self._goals:
            if all(literal in causes for literal in goal):
                useful = _closure(goal, causes)
                steps = [s for s in self._steps if s.needs <= useful and s.makes & useful]
                limit = math.inf if best is None else len(best)
                if (plan := _search(state, goal, steps, useful, limit)) is not None:
                    best = _purposeful(plan, steps)
        return best

    def _ground(
        self, clause: Clause, action: Action | None = None
    ) -> Iterator[tuple[Row, Literals, Literals]]:
        """The arguments, needs and effects of each choice that the unchanging facts allow."""
        fluents = self._domain.fluents
        needs = [literal for literal in clause if literal.predicate in fluents]
        # Equating each constant with itself puts those of `needs` among the query's columns.
        same = [Literal("=", (t, t)) for need in needs for t in need.terms if t[0] != "?"]
        query = Query((*(literal for literal in clause if literal not in needs), *same))
        effects = [literal for literal, when in action.effects if not when] if action else []
        arguments = query.pick(action.parameters if action else ())
        needs_of, effects_of = (self._numbering(query, literals) for literals in (needs, effects))
        for answer in sorted(query.answers(self._problem.facts)):
            makes = effects_of(answer)
            makes -= {n - 1 for n in makes if n % 2}  # A fact both deleted and added is added.
            yield arguments(answer), needs_of(answer), makes

    def _numbering(self, query: Query, literals: Iterable[Literal]) -> Callable[[Row], Literals]:
        """A function from an answer of the query to what these literals then say."""
        numbers = self._numbers
        picks = [(predicate, query.pick(terms), sign) for predicate, terms, sign in literals]
        return lambda answer: frozenset(
            2 * numbers.setdefault((predicate, pick(answer)), len(numbers)) + sign
            for predicate, pick, sign in picks
        )


def _relevant(domain: Domain, goal: Iterable[Clause]) -> list[Action]:
    """The actions that can serve the goal, or serve an action that can."""
    found, clauses = set(), list(goal)
    while clauses:
        for wanted in clauses.pop():
            for action, (literal, _) in domain.fluents.get(wanted.predicate, ()):
                if literal.positive == wanted.positive and action not in found:
                    found.add(action)
                    clauses += action.precondition
    return [action for action in domain.actions if action in found]


def _causes(state: Literals, steps: Sequence[Step]) -> dict[int, set[int]]:
    """For each literal in reach if nothing were undone, the needs of the first steps to make it."""
    causes: dict[int, set[int]] = {literal: set() for literal in state}
    while True:
        reached = frozenset(causes)
        for step in steps:
            if step.needs <= reached:
                for literal in step.makes - reached:
                    causes.setdefault(literal, set()).update(step.needs)
        if len(causes) == len(reached):
            return causes


def _closure(literals: Literals, causes: Mapping[int, set[int]]) -> Literals:
    while (more := literals.union(*(causes[literal] for literal in literals))) != literals:
        literals = more
    return literals


def _search(
    start: Literals, goal: Literals, steps: Sequence[Step], useful: Literals, limit: float
) -> list[Step] | None:
    """The shortest plan, if it has fewer than `limit` steps. States keep only `useful` literals."""
    moves = [(s, frozenset(n ^ 1 for n in s.makes), s.makes & useful) for s in steps]
    plans: dict[Literals, list[Step]] = {start & useful: []}
    queue = list(plans)
    for state in queue:
        if len(plans[state]) >= limit:
            break
        if goal <= state:
            return plans[state]
        for step, undoes, makes in moves:
            if step.needs <= state and (after := state - undoes | makes) not in plans:
                plans[after] = [*plans[state], step]
                queue.append(after)
    return None


def _purposeful(plan: Sequence[Step], steps: Sequence[Step]) -> list[Step]:
    """Among steps that do the same, takes the one that shares most with the step after it.

    Two shelves may stand at one place. Going to either will do, but a reader expects the right one.
    """
    chosen = list(plan)
    for i, (step, following) in enumerate(itertools.pairwise(plan)):
        twins = [s for s in steps if (s.needs, s.makes) == (step.needs, step.makes)]
        chosen[i] = max(twins, key=lambda s: len(set(s.arguments) & set(following.arguments)))
    return chosen
