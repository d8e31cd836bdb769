"""Do a piece of work on every process or on the first, so that all succeed or all raise."""

import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

# The others wait while one rank writes a large model. A dead rank is noticed at once all the same.
_PATIENCE = timedelta(hours=3)
# A failed rank waits no longer to tell the others, who may be stuck in a collective without it.
_TELLING_SECONDS = 20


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
        self._telling: threading.Thread | None = None

    def _exchange(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.count
        if self._group is not None:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def gather(self, value: T) -> list[T]:
        if self._telling:
            self._telling.join()
        return self._exchange(value)

    def _tell(self, error: BaseException) -> None:
        with suppress(RuntimeError):  # The others are gone.
            self._exchange(_sendable(error))

    @contextmanager
    def together(self) -> Iterator[None]:
        """End the block when all ranks have. If one raises in it, all raise."""
        if self._telling:
            self._telling.join()
        try:
            yield
        except BaseException as error:
            self._telling = threading.Thread(target=self._tell, args=(error,), daemon=True)
            self._telling.start()
            self._telling.join(_TELLING_SECONDS)
            raise
        errors: list[BaseException | None] = self.gather(None)
        for other in filter(None, errors):
            raise other

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`."""
        with self.together():
            value = work()
        return self.gather(value)

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give its result to all."""
        results: list[Any] = self.each(lambda: work() if self.rank == 0 else None)
        return results[0]


@lru_cache(maxsize=1)
def _ranks_of(world: object) -> Ranks:
    return Ranks()


def shared_ranks() -> Ranks:
    """One Ranks for all calls from the main thread, as each new one opens connections."""
    return _ranks_of(dist.group.WORLD if dist.is_available() else None)
