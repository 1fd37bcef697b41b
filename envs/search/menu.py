"""A few ready-made actions, for models too small to write their own.

Nothing here sees the gold answers: a menu is made from the question and the passages shown.
"""

import re
from collections.abc import Iterable, Sequence

from stepcredit.envs.search.metrics import words
from stepcredit.envs.search.retrievers import Passage

_SEARCHES, _ANSWERS, _WORDS = 3, 6, 8  # The most of each in a menu, and the most words in one.
_TOKEN = re.compile(r"\w+(?:[-'’.,]\w+)*|\S")
_YES_OR_NO = re.compile(r"(are|can|could|did|do|does|had|has|have|is|was|were|will)\b", re.I)
_WANTS_NUMBER = re.compile(r"^when\b|\bhow (many|much)\b|\b(year|date)\b", re.I)
_OPENER = re.compile(  # Words that are capitalised only because they open a sentence.
    rf"{_YES_OR_NO.pattern}|an?|after|as|at|before|between|both|by|during|for|from|he|her|his|how"
    r"|if|in|its?|of|on|she|the|their|they|this|to|what|when|where|which|while|who|whose|why|with",
    re.I,
)


def searches(question: str, passages: Sequence[Passage], asked: Sequence[str]) -> list[str]:
    """Names not yet searched for: the question's together, the passages', the question's alone."""
    own = _names(question)
    leads = [name for name in _news(question, passages) if " " in name and not _numeric(name)]
    return _first(_SEARCHES, [" ".join(own) or question, *leads, *own], without=asked)


def answers(question: str, passages: Sequence[Passage]) -> list[str]:
    """Yes and no where they fit; else names, with those of the kind that is asked for first."""
    if _YES_OR_NO.match(question) and " or " not in question:
        return ["yes", "no"]
    own, news = _names(question), _news(question, passages)
    names = [*own, *news] if " or " in question else [*news, *own]
    names.sort(key=lambda name: _numeric(name) != bool(_WANTS_NUMBER.search(question)))
    return _first(_ANSWERS, names) or ["unknown"]


def _news(question: str, passages: Sequence[Passage]) -> list[str]:
    """The titles and names that the passages add to the question."""
    known = set(words(question))
    names = (name for passage in passages for name in (passage.title, *_names(passage.text)))
    return [name for name in names if not known.issuperset(words(name))]


def _names(text: str) -> list[str]:
    """Runs of capitalised words and numbers."""
    runs: list[list[str]] = [[]]
    for token in _TOKEN.findall(text):
        if (token[0].isupper() or token[0].isdigit()) and (
            runs[-1] or not _OPENER.fullmatch(token)
        ):
            runs[-1].append(token)
        elif runs[-1]:
            runs.append([])
    return [re.sub(r"['’]s$", "", " ".join(run)) for run in runs if run]


def _numeric(name: str) -> bool:
    return any(map(str.isdigit, name))


def _first(count: int, texts: Iterable[str], without: Sequence[str] = ()) -> list[str]:
    """The first few different texts, cut short and made safe to put inside a tag."""
    seen = [[], *map(words, without)]
    chosen: list[str] = []
    for text in texts:
        short = " ".join(re.sub("[<>]", " ", text).split()[:_WORDS])
        if len(chosen) < count and words(short) not in seen:
            seen.append(words(short))
            chosen.append(short)
    return chosen
