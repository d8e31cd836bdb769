"""Which examples each step holds: a function of the seed and the step's number alone."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from tuneline.config.train import Train
from tuneline.data.examples import Example, Examples, Ints


def shuffled(count: int, *key: int) -> Ints:
    """A permutation that sorts by SplitMix64, as numpy may change its shuffle between versions."""
    state = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(xxhash.xxh3_64_intdigest(" ".join(map(str, key)).encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return np.argsort(state)


def quotas(sizes: Sequence[int], weights: Sequence[float | None]) -> list[int]:
    """How many examples each source gives to an epoch, which is as long as all sources together."""
    if all(weight is None for weight in weights):
        return list(sizes)
    shares = np.cumsum([0, *(weight or 1 for weight in weights)])
    edges = np.round(shares / shares[-1] * sum(sizes)).astype(int)
    return [max(1, int(quota)) for quota in np.diff(edges)]


@dataclass(frozen=True)
class _Epoch:
    number: int
    indices: Ints
    passes: Ints  # How often each example has been drawn before.
    edges: Ints  # Step k holds indices[edges[k]:edges[k + 1]].


class Order:
    """Steps do not cross epochs, so an epoch's last step may be smaller than the others.

    `steps_per_epoch` is the first epoch's. With `batch_tokens` later epochs may differ a little.
    """

    def __init__(self, examples: Examples, train: Train) -> None:
        self._examples = examples
        self._train = train
        self._sizes = [len(part.positions) for part in examples.parts]
        self._quotas = quotas(self._sizes, [part.weight for part in examples.parts])
        self._current = self._lay_out(0)
        self.steps_per_epoch = len(self._current.edges) - 1
        self._steps_before = [0, self.steps_per_epoch]
        whole = math.floor(train.epochs)
        self.total_steps = train.steps or max(1, self._first_step(whole) + self._rest(whole))

    def _rest(self, whole: int) -> int:
        fraction = self._train.epochs - whole
        steps = self._first_step(whole + 1) - self._first_step(whole) if fraction else 0
        return math.ceil(round(fraction * steps, 6))

    def _lay_out(self, number: int) -> _Epoch:
        """Each source is drawn in shuffled passes that run on across epochs, so none is missed."""
        seed, offset = self._train.seed, 0
        indices, passes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for source, (size, quota) in enumerate(zip(self._sizes, self._quotas, strict=True)):
            first, last = number * quota, (number + 1) * quota
            for lap in range(first // size, -(-last // size)):
                drawn = shuffled(size, seed, source, lap)
                indices.append(offset + drawn[max(first - lap * size, 0) : last - lap * size])
                passes.append(np.full(len(indices[-1]), lap))
            offset += size
        mix = shuffled(sum(self._quotas), seed, number)
        order = np.concatenate(indices)[mix]
        return _Epoch(number, order, np.concatenate(passes)[mix], self._edges(order))

    def _edges(self, order: Ints) -> Ints:
        budget = self._train.batch_tokens
        if not budget:
            return np.append(np.arange(0, len(order), self._train.batch_size), len(order))
        before = np.append(0, np.cumsum(self._examples.lengths[order]))
        edges = [0]
        while edges[-1] < len(order):
            fits = int(np.searchsorted(before, before[edges[-1]] + budget, side="right")) - 1
            edges.append(max(fits, edges[-1] + 1))  # An example past the budget is a step alone.
        return np.array(edges)

    def _first_step(self, epoch: int) -> int:
        """How many steps come before this epoch."""
        if not self._train.batch_tokens:
            return epoch * self.steps_per_epoch
        while len(self._steps_before) <= epoch:
            steps = len(self._lay_out(len(self._steps_before) - 1).edges) - 1
            self._steps_before.append(self._steps_before[-1] + steps)
        return self._steps_before[epoch]

    def epoch(self, n: int) -> int:
        """The epoch, from 0, that step n belongs to."""
        if not self._train.batch_tokens:
            return (n - 1) // self.steps_per_epoch
        while self._steps_before[-1] < n:
            self._first_step(len(self._steps_before))
        return bisect.bisect_left(self._steps_before, n) - 1

    def ends_epoch(self, n: int) -> bool:
        return self.epoch(n + 1) != self.epoch(n)

    def _span(self, n: int) -> slice:
        number = self.epoch(n)
        if self._current.number != number:
            self._current = self._lay_out(number)
        within = n - 1 - self._first_step(number)
        return slice(*self._current.edges[within : within + 2])

    def indices(self, n: int) -> Ints:
        """The positions in `examples` of step n's examples. Steps count from 1."""
        span = self._span(n)
        return self._current.indices[span]

    def step(self, n: int) -> list[Example]:
        span = self._span(n)
        drawn = zip(self._current.indices[span], self._current.passes[span], strict=True)
        return [self._examples.get(int(index), int(lap)) for index, lap in drawn]
