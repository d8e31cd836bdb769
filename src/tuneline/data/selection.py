"""Which examples are held out, repeated or on both sides. Rows are compared by their text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuneline.data.examples import Ints, Part
from tuneline.data.notes import PLACES_KEPT, Placed


def _row_starts(part: Part) -> NDArray[Any]:
    return part.positions[part.table.index["first"][part.positions]]


def _hashes(parts: Sequence[Part]) -> Ints:
    """One for each row."""
    hashes = [part.table.index["row"][_row_starts(part)] for part in parts]
    return hashes[0] if len(hashes) == 1 else np.concatenate([np.zeros(0, np.int64), *hashes])


def hold_out(parts: Sequence[Part], fraction: float) -> tuple[list[Part], list[Part]]:
    """The training and the validation examples.

    The rows with the lowest hashes are held out. So copies of a row fall on one side, and the
    choice is the same for every seed, tokenizer and order of rows. With too few rows to choose
    from, as in one long document, each source gives up its last examples.
    """
    hashes = _hashes(parts)
    hashes.sort()
    wanted = round(fraction * len(hashes))
    windowed = sum(len(part.positions) for part in parts) > len(hashes)
    count = min(max(wanted, 1), len(hashes) - 1)
    if count > 0 and hashes[count - 1] < hashes[-1] and (wanted or not windowed):
        held = [part.table.index["row"][part.positions] <= hashes[count - 1] for part in parts]
    else:
        sizes = [len(part.positions) for part in parts]
        kept = [max(1, size - max(1, round(fraction * size))) for size in sizes]
        held = [np.arange(size) >= keep for size, keep in zip(sizes, kept, strict=True)]
    sides = list(zip(parts, held, strict=True))
    return (
        [replace(part, positions=part.positions[~out]) for part, out in sides],
        [replace(part, positions=part.positions[out], weight=None) for part, out in sides],
    )


def _noted(id: str, parts: Sequence[Part], flagged: NDArray[np.bool_]) -> list[Placed]:
    places: list[str] = []
    count = int(flagged.sum())
    for part in parts if count else ():
        starts = _row_starts(part)
        places += map(part.source, starts[flagged[: len(starts)]][:PLACES_KEPT])
        flagged = flagged[len(starts) :]
    return [Placed(id, count, places[:PLACES_KEPT])] if count else []


def duplicates(parts: Sequence[Part]) -> list[Placed]:
    hashes = _hashes(parts)
    order = np.argsort(hashes, kind="stable")
    hashes.sort()
    flagged = np.zeros(len(hashes), bool)
    flagged[order[1:][hashes[1:] == hashes[:-1]]] = True
    return _noted("duplicate-rows", parts, flagged)


def shared_rows(train: Sequence[Part], validation: Sequence[Part]) -> list[Placed]:
    known, asked = _hashes(train), _hashes(validation)
    known.sort()
    flagged = np.searchsorted(known, asked, "right") > np.searchsorted(known, asked, "left")
    return _noted("shared-with-validation", validation, flagged)
