"""When an action is admissible, and what it does."""

import functools
from collections.abc import Callable, Sequence

from stepcredit.envs.alfworld.facts import (
    EMPTY,
    Clause,
    Facts,
    Literal,
    Query,
    Relation,
    Row,
    Unsupported,
)
from stepcredit.envs.alfworld.grammar import DELETED
from stepcredit.envs.alfworld.pddl import Action, Domain


class Rule:
    """An action of a domain, as queries. `arguments` are values for its parameters.

    Attributes:
        reads: The predicates that can change its admissible arguments.
    """

    def __init__(self, action: Action, domain: Domain) -> None:
        self.action = action
        predicates = {literal.predicate for clause in action.precondition for literal in clause}
        self.reads = frozenset(predicates & domain.fluents.keys())
        self._clauses = []
        for clause in action.precondition:
            query = Query(clause, fluents=domain.fluents)
            self._clauses.append(
                (query, query.pick(action.parameters), _idle(action, clause, query))
            )
        self._effects = []
        for literal, when in action.effects:
            query = Query(when, tuple(action.parameters))
            self._effects.append((literal, query, query.pick(literal.terms)))
        self._effects.sort(key=lambda effect: effect[0].positive)

    def admissible(self, facts: Facts) -> set[Row]:
        return {
            arguments(answer)
            for query, arguments, idle in self._clauses
            for answer in query.answers(facts)
            if not (idle and idle(answer))
        }

    def changes(self, facts: Facts, arguments: Row) -> dict[str, Relation]:
        """The relations that the action replaces. A fact both deleted and added is added."""
        changed: dict[str, frozenset[Row]] = {}
        for literal, query, pick in self._effects:
            if query.answers(facts, arguments):
                gains, loses = literal.predicate, DELETED + literal.predicate
                if not literal.positive:
                    gains, loses = loses, gains
                row = {pick(arguments)}
                changed[gains] = changed.get(gains, facts.get(gains, EMPTY).rows) | row
                changed[loses] = changed.get(loses, facts.get(loses, EMPTY).rows) - row
        return {
            predicate: Relation(rows)
            for predicate, rows in changed.items()
            if rows != facts.get(predicate, EMPTY).rows
        }


@functools.lru_cache(maxsize=8)
def rules_of(domain: Domain) -> Sequence[Rule]:
    return [Rule(action, domain) for action in domain.actions]


def _idle(action: Action, clause: Clause, query: Query) -> Callable[[Row], bool] | None:
    """A test for answers with which the action can change nothing, or None if there are none.

    Upstream's planner drops those, which is why one cannot go to where one already is.
    """
    required = [literal for literal in clause if literal.positive]
    added = [literal for literal, _ in action.effects if literal.positive]
    predicates = {literal.predicate for literal in required}
    if any(e.positive and not when and e.predicate not in predicates for e, when in action.effects):
        return None
    if any(when or not (e.positive or e.negated() in required) for e, when in action.effects):
        raise Unsupported(f"the action `{action.name}`, whose effects may all be void")

    def undoing(effect: Literal) -> list[Callable[[Row], Row]]:
        """An addition is void if the fact is required, and a deletion if the fact is added."""
        others = required if effect.positive else added
        return [query.pick(other.terms) for other in others if other.predicate == effect.predicate]

    pairs = [(query.pick(effect.terms), undoing(effect)) for effect, _ in action.effects]

    def idle(answer: Row) -> bool:
        return all(fact(answer) in [other(answer) for other in others] for fact, others in pairs)

    return idle
