"""Stops a reply at a stop id or a string, however the string was split into tokens."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

STOPPED = -1


def stop_automaton(
    pieces: Sequence[str], stop_ids: Sequence[int], stop_strings: Sequence[str]
) -> npt.NDArray[np.int32]:
    """A table [state, token] of the next state, or `STOPPED`. A reply starts in state 0.

    A state is the longest beginning of a stop string with which the text so far ends.
    `pieces` is the text of each token.
    """
    states = sorted({""} | {stop[:n] for stop in stop_strings for n in range(len(stop))}, key=len)
    firsts = {stop[0] for stop in stop_strings}
    table = np.zeros((len(states), len(pieces)), np.int32)
    for token, piece in enumerate(pieces):
        opens = not firsts.isdisjoint(piece)
        if not opens and not any(piece[:1] in stop for stop in stop_strings):
            continue  # It can neither begin a stop string nor go on with one.
        for index, state in enumerate(states):
            text = state + piece
            if any(stop in text for stop in stop_strings):
                table[index, token] = STOPPED
            elif opens or any(stop.startswith(text) for stop in stop_strings):
                table[index, token] = max(i for i, s in enumerate(states) if text.endswith(s))
    table[:, list(stop_ids)] = STOPPED
    return table
