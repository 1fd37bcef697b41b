"""Notices values that a person would call equal, and that are compared as different."""

import unicodedata

from stepcredit.experiments.records.source import quoted
from stepcredit.experiments.records.steps import Steps

_COMPARED = ("group", "episode", "observation", "action")


def lookalike_warnings(steps: Steps) -> list[str]:
    """A warning for each field with two texts that differ only in case, spacing or Unicode form.

    They are not merged: an environment may well tell `Look` from `look`.
    """
    warnings = []
    for field in _COMPARED:
        column = steps.columns.get(field, [])
        spellings: dict[str, str] = {}
        for text in dict.fromkeys(value for value in column if isinstance(value, str)):
            key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
            if (first := spellings.setdefault(key, text)) != text:
                one, other = (
                    f"{quoted(each)} ({steps.source.place(column.index(each))})"
                    for each in (first, text)
                )
                warnings.append(
                    f"{field} {one} and {other} count as different, "
                    "though only their case, spacing or Unicode form differs"
                )
                break
    return warnings
