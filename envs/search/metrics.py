"""SQuAD's two measures of a short answer, each against the closest gold answer."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def words(text: str) -> list[str]:
    """The words in lower case, without punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def exact_match(answer: str, gold: Sequence[str]) -> bool:
    return words(answer) in map(words, gold)


def f1(answer: str, gold: Sequence[str]) -> float:
    """The harmonic mean of the precision and the recall of the words, repeats counted."""
    if exact_match(answer, gold):  # Also where nothing is left of either, as with "The The".
        return 1.0
    said = Counter(words(answer))
    truths = (Counter(words(text)) for text in gold)
    return max((2 * (said & t).total() / (said.total() + t.total()) for t in truths), default=0.0)
