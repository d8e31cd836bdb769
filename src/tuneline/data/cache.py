"""Tokenised examples on disk: written once, in batches, and read through a memory map."""

import errno
import json
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from tuneline.errors import DataError
from tuneline.runs import atomic
from tuneline.runs.caches import cache_folder

TOKENS = pa.schema(
    {
        "ids": pa.large_binary(),  # Little-endian int32.
        "trained": pa.list_(pa.int32()),  # Where trained spans start and end, in turn.
        "target": pa.large_binary(),
        "text": pa.large_string(),  # Kept for fill-in-the-middle, which splits it anew each epoch.
    }
)
# Apart from the tokens, so that counting and ordering touch none of their pages.
INDEX = np.dtype(
    [
        ("length", "<i4"),
        ("trained", "<i4"),
        ("file", "<i4"),
        ("line", "<i4"),
        ("row", "<i8"),  # A hash of the row's text, whatever the tokenizer.
        ("content", "<i8"),  # A hash of the tokens and the mask.
        ("first", "?"),  # False for a chat row's later examples.
    ]
)
ABANDONED_SECONDS = 24 * 3600


@dataclass(slots=True)
class Encoded:
    """An example on its way into a table."""

    ids: list[int]
    trained: list[tuple[int, int]]
    target: list[int] | None = None
    text: str | None = None
    file: int = 0
    line: int = 0
    row: int = 0
    first: bool = True


def digest(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content) >> 1


class Table:
    """One source's examples. `facts` holds its counts and the notes on its rows."""

    def __init__(self, folder: Path) -> None:
        self.facts: dict[str, Any] = json.loads((folder / "facts.json").read_bytes())
        self._tokens = pa.ipc.open_file(pa.memory_map(str(folder / "tokens.arrow")))
        self._starts = np.cumsum([0, *self.facts["batches"]])
        entries = pa.memory_map(str(folder / "index.bin")).read_buffer()
        self.index: NDArray[Any] = np.frombuffer(entries, INDEX, int(self._starts[-1]))

    def read(self, position: int) -> tuple[Any, NDArray[np.bool_], Any, str]:
        """An example's ids, mask, target ids and text."""
        number = int(np.searchsorted(self._starts, position, side="right")) - 1
        batch = self._tokens.get_batch(number)
        at = position - int(self._starts[number])
        packed, edges, target, text = (column[at].as_py() for column in batch.columns)
        ids = np.frombuffer(packed, "<i4").astype(np.int64)
        trained = np.zeros(len(ids), bool)
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            trained[start:end] = True
        return ids, trained, target and np.frombuffer(target, "<i4").astype(np.int64), text


def _columns(batch: Sequence[Encoded]) -> tuple[pa.RecordBatch, NDArray[Any], int]:
    """The batch's tokens, its index entries and its highest id."""
    rows, entries = [], []
    for example in batch:
        ids = np.array(example.ids, "<i4").tobytes()
        target = None if example.target is None else np.array(example.target, "<i4").tobytes()
        edges = [edge for span in example.trained for edge in span]
        extra = len(example.target or ())
        trained = sum(edges[1::2]) - sum(edges[::2]) + extra
        content = digest(b"%a %b%b" % (edges + [extra], ids, target or b""))
        rows.append((ids, edges, target, example.text))
        place = (example.file, example.line, example.row, content, example.first)
        entries.append((len(example.ids) + extra, trained, *place))
    every_id = np.frombuffer(b"".join(row[0] + (row[2] or b"") for row in rows), "<i4")
    tokens = pa.record_batch([list(column) for column in zip(*rows, strict=True)], schema=TOKENS)
    return tokens, np.array(entries, INDEX), int(every_id.max())


def _write(folder: Path, batches: Iterable[Sequence[Encoded]]) -> dict[str, Any]:
    sizes, highest = [], 0
    with (
        open(folder / "tokens.arrow", "wb") as sink,
        pa.ipc.new_file(sink, TOKENS) as writer,
        open(folder / "index.bin", "wb") as index,
    ):
        for batch in filter(None, batches):
            tokens, entries, highest_here = _columns(batch)
            writer.write_batch(tokens)
            index.write(entries.tobytes())
            sizes.append(len(batch))
            highest = max(highest, highest_here)
    return {"batches": sizes, "highest_id": highest}


def find(key: str) -> Table | None:
    """The table stored under this key. One that a purge has damaged is cleared away."""
    folder = cache_folder("tokens") / key
    if not folder.exists():
        return None
    try:
        return Table(folder)
    except (OSError, ValueError, KeyError):
        with suppress(OSError):
            atomic.discard(folder)
        return None


def _clear_abandoned(root: Path) -> None:
    """Other nodes may be writing here, so only what has long been untouched is a leftover."""
    for folder in root.glob(atomic.LEFTOVER + "*"):
        with suppress(OSError):
            touched = max(path.stat().st_mtime for path in (folder, *folder.iterdir()))
            if time.time() - touched > ABANDONED_SECONDS:
                shutil.rmtree(folder)


def build(
    key: str | None, batches: Iterable[Sequence[Encoded]], facts: Callable[[], dict[str, Any]]
) -> Table:
    """Write a table, and keep it under `key` unless it has none or its facts say it is a sample.

    Writers that race each finish their own copy, and the first to be renamed stays.
    """
    root = cache_folder("tokens")
    scratch = atomic.scratch_name(root / (key or "sample"))
    try:
        scratch.mkdir(parents=True)
        _clear_abandoned(root)
        known = _write(scratch, batches) | facts()
        (scratch / "facts.json").write_text(json.dumps(known))
        if not key or known["sampled"]:
            return Table(scratch)  # The map outlives the files.
        try:
            atomic.commit_folder(scratch, root / key)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        return Table(root / key)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        raise DataError(
            f"{root}: cannot write the token cache: {error.strerror or error}.",
            "Set TUNELINE_CACHE to a folder with room that you may write to.",
            id="no-space-left" if full else "token-cache",
        ) from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
