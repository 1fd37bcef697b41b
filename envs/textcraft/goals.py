"""The goals of each split, the recipes shown with a goal, and a way to reach it."""

import functools
import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from stepcredit.envs.textcraft.recipes import Cookbook, Recipe

T = TypeVar("T")
_Plan = tuple[tuple[str, ...], Counter[str]]  # Commands, and the stock that they leave unclaimed.

STACK = 64  # How many of a raw thing the listed commands and the solutions fetch at once.
_MIN_DEPTH = 2
_DISTRACTORS = 10
_TEST_EVERY = 5


def goals(book: Cookbook, split: str) -> dict[str, int]:
    """A split's goals and their depths. A fifth of each depth is held out for `test`."""
    depths = {item: book.depth(item) for item in book.recipes}
    chosen: dict[str, int] = {}
    for depth in range(_MIN_DEPTH, max(depths.values()) + 1):
        peers = _shuffled((item for item in depths if depths[item] == depth), seed="split")
        held_out = set(peers[: round(len(peers) / _TEST_EVERY)])
        chosen |= {item: depth for item in sorted(peers) if (item in held_out) == (split == "test")}
    return chosen


@functools.cache
def shown(book: Cookbook, goal: str) -> tuple[Recipe, ...]:
    """The goal's recipes, shuffled with a few others that use the same ingredients."""
    tree = book.tree(goal)
    ingredients = {name for recipe in tree for name, _ in recipe.inputs}
    others = (
        recipe
        for ways in book.recipes.values()
        for recipe in ways
        if any(name in ingredients for name, _ in recipe.inputs) and recipe not in tree
    )
    distractors = _shuffled(others, seed=f"distractors of {goal}")[:_DISTRACTORS]
    return tuple(_shuffled(tree + distractors, seed=goal))


def solution(book: Cookbook, goal: str) -> tuple[str, ...]:
    """Commands that craft the goal. They are few, but not always the fewest."""
    return _obtain(book, goal, 1, ((), Counter()))[0]


def _obtain(book: Cookbook, item: str, count: int, plan: _Plan) -> _Plan:
    """Extends a plan until it has `count` of an item, and claims those."""
    commands, stock = plan
    if stock[item] >= count:
        return commands, stock - Counter({item: count})
    if item in book.raw:
        fetched = (*commands, f"get {STACK} {item}"), stock + Counter({item: STACK})
        return _obtain(book, item, count, fetched)
    recipes = (recipe for way in book.recipes[item] for recipe in book.concrete(way))
    plans = (_craft(book, recipe, count, plan) for recipe in recipes)
    return min(plans, key=lambda candidate: len(candidate[0]))


def _craft(book: Cookbook, recipe: Recipe, count: int, plan: _Plan) -> _Plan:
    """As `_obtain`, with one recipe."""
    while plan[1][recipe.item] < count:
        for name, needed in recipe.inputs:
            plan = _obtain(book, name, needed, plan)
        plan = (*plan[0], str(recipe)), plan[1] + Counter({recipe.item: recipe.count})
    return _obtain(book, recipe.item, count, plan)


def _shuffled(items: Iterable[T], seed: str) -> list[T]:
    """An order that depends on the seed and the items' text alone."""
    return sorted(items, key=lambda item: hashlib.sha256(f"{seed}/{item}".encode()).digest())
