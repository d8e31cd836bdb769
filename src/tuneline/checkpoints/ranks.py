"""Do a piece of work on every process or on the first, so that all succeed or all raise."""

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

# The others wait while one rank writes a large model. A dead rank is noticed at once all the same.
_PATIENCE = timedelta(hours=3)


def _sendable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


class Ranks:
    """All processes, joined by a group of their own that a background thread may use.

    Creating one is collective. Without torch.distributed there is one rank.
    """

    def __init__(self) -> None:
        joined = dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if joined else 0
        self.count: int = dist.get_world_size() if joined else 1
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.count > 1 else None

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.count
        if self._group is not None:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def agree(self, error: BaseException | None) -> None:
        """Raise on every rank if any has an error: its own, or else the lowest rank's."""
        errors = self.gather(None if error is None else _sendable(error))
        for found in (error, *errors):
            if found is not None:
                raise found

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`."""
        try:
            value = work()
        except Exception as error:
            self.agree(error)
        self.agree(None)
        return self.gather(value)

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give its result to all."""
        results: list[Any] = self.each(lambda: work() if self.rank == 0 else None)
        return results[0]
