"""Reads a user's file of rollouts into the typed columns that `stepcredit.credit` takes.

records.add_arguments(parser)                       # FILE and --column
steps = records.read(args, needs={"observation"})
with steps.naming_lines():                          # a StepError now names its line
    credit.estimate("gigpo", steps.columns)
"""

from stepcredit.experiments.records.columns import ON_REQUEST
from stepcredit.experiments.records.embeddings import EMBEDDING_FIELDS, stored_embeddings
from stepcredit.experiments.records.flags import options
from stepcredit.experiments.records.lookalikes import lookalike_warnings
from stepcredit.experiments.records.steps import Steps, add_arguments, read
from stepcredit.experiments.records.values import as_text

__all__ = [
    "EMBEDDING_FIELDS",
    "ON_REQUEST",
    "Steps",
    "add_arguments",
    "as_text",
    "lookalike_warnings",
    "options",
    "read",
    "stored_embeddings",
]
