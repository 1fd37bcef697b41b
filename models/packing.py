"""Packs sequences into rows of one fixed shape, computing a shared prefix only once.

Sorted sequences walk their prefix tree depth first, which is the layout that `attention` masks.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from stepcredit.models.decoder import Decoder, Pass
from stepcredit.models.sharding import ANYWHERE, Placement
from stepcredit.models.tokenizer import Ids

NO_READ = -1


class Rows(NamedTuple):
    """Packed tokens, and the places where their hidden states are read."""

    ids: Any  # [rows, tokens]
    positions: Any  # [rows, tokens]
    ends: Any  # [rows, tokens]
    columns: Any  # [rows, reads]
    reads: Any  # [rows, reads]: an index into all sequences' reads, in input order, or NO_READ

    def run(
        self,
        model: Decoder,
        placement: Placement = ANYWHERE,
        *,
        tap: bool = False,
        remat: bool = False,
    ) -> Pass:
        """Runs the model, and keeps only the hidden states that are read."""
        taps = self.columns if tap else None
        out = model.run(
            self.ids, self.positions, self.ends, tap=taps, remat=remat, placement=placement
        )
        hidden = jnp.take_along_axis(out.hidden, self.columns[..., None], axis=1)
        return out._replace(hidden=hidden)

    def unpack(self, values: npt.NDArray[Any], into: npt.NDArray[Any]) -> None:
        """Writes values[rows, reads, ...] to their places among all sequences' reads."""
        used = self.reads != NO_READ
        into[self.reads[used]] = values[used]


def shared_length(a: Ids, b: Ids) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


class _Row:
    def __init__(self, tokens: int, reads: int) -> None:
        self.arrays = Rows(
            ids=np.zeros(tokens, np.int32),
            positions=np.zeros(tokens, np.int32),
            ends=np.arange(1, tokens + 1, dtype=np.int32),
            columns=np.zeros(reads, np.int32),
            reads=np.full(reads, NO_READ, np.int32),
        )
        self._tokens = self._reads = 0
        self._last: Ids = ()
        self._path = np.zeros(0, np.int32)  # The columns of the last sequence.

    def add(self, sequence: Ids, reads: range, share: bool) -> bool:
        """Appends a sequence if it fits."""
        shared = shared_length(self._last, sequence) if share else 0
        start, stop = self._tokens, self._tokens + len(sequence) - shared
        slots = slice(self._reads, self._reads + len(reads))
        if stop > len(self.arrays.ids) or slots.stop > len(self.arrays.reads):
            return False
        self._path = np.concatenate([self._path[:shared], np.arange(start, stop)])
        self.arrays.ids[start:stop] = sequence[shared:]
        self.arrays.positions[start:stop] = np.arange(shared, len(sequence))
        self.arrays.ends[self._path] = stop
        self.arrays.columns[slots] = self._path[-len(reads) :]
        self.arrays.reads[slots] = reads
        self._tokens, self._reads, self._last = stop, slots.stop, sequence
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The one shape of a program's batches.

    Attributes:
        rows: Rows in a batch. The last batch is filled up with empty ones.
        row_tokens: The tokens that a row holds.
        row_reads: The reads that a row holds.
        share_prefixes: Whether sequences in a row share the tokens that they begin with.
    """

    rows: int
    row_tokens: int
    row_reads: int
    share_prefixes: bool = True

    def pack(self, sequences: Sequence[Ids], reads: Sequence[int]) -> Iterator[Rows]:
        """Yields batches. A sequence is never split between rows.

        Args:
            sequences: Token ids.
            reads: For each sequence, how many of its last tokens' hidden states are wanted.
        """
        firsts = np.cumsum([0, *reads]).tolist()
        packed: list[_Row] = []
        for i in sorted(range(len(sequences)), key=sequences.__getitem__):
            item = (sequences[i], range(firsts[i], firsts[i + 1]), self.share_prefixes)
            if not (packed and packed[-1].add(*item)):
                packed.append(_Row(self.row_tokens, self.row_reads))
                if not packed[-1].add(*item):
                    raise ValueError(f"a sequence of {len(sequences[i])} tokens does not fit a row")
        packed += [_Row(self.row_tokens, self.row_reads) for _ in range(-len(packed) % self.rows)]
        for first in range(0, len(packed), self.rows):
            arrays = [row.arrays for row in packed[first : first + self.rows]]
            yield Rows(*map(np.stack, zip(*arrays, strict=True)))
