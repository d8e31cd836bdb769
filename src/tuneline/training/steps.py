"""One optimizer step, or one validation, over however many passes and ranks it takes."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from tuneline.data.examples import Example, Examples
from tuneline.training import packing, ranks
from tuneline.training.batches import Batch
from tuneline.training.engines.engine import Engine

VALIDATION_ROUND = 32  # Examples for each rank between two looks at the stop request.


@dataclass(frozen=True)
class Work:
    """This rank's passes over a set of examples, and the counts of the whole set."""

    batches: list[Batch]
    tokens: int
    targets: int

    @property
    def largest_pack(self) -> int:
        return max(batch.inputs["input_ids"].numel() for batch in self.batches)


def divide(engine: Engine, examples: Sequence[Example], limit: int, device: torch.device) -> Work:
    """Every rank gets as many passes as the busiest, because sharded engines work in lockstep."""
    objective = engine.objective
    shares = [
        objective.groups(share, limit) for share in packing.over_ranks(examples, ranks.count())
    ]
    mine = [objective.batch(group) for group in shares[ranks.rank()]]
    if missing := max(map(len, shares)) - len(mine):
        mine += [replace(objective.batch([min(examples, key=packing.size)]), weight=0.0)] * missing
    return Work(
        [batch.to(device) for batch in mine],
        sum(map(packing.size, examples)),
        sum(map(packing.targets, examples)),
    )


def seed(run_seed: int, step: int) -> None:
    """Dropout depends on the seed, step and rank alone, whatever came before in this process."""
    value = int(np.random.SeedSequence([run_seed, step, ranks.rank()]).generate_state(1)[0])
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def accumulate(engine: Engine, work: Work) -> torch.Tensor:
    """Add up the gradient of the mean loss over the step's targets, never waiting for a GPU."""
    last = len(work.batches) - 1
    sums = [engine.accumulate(b, 1 / work.targets, i == last) for i, b in enumerate(work.batches)]
    return torch.stack(sums).sum(0)


def scores(sums: Sequence[float], targets: int) -> dict[str, float]:
    loss, entropy, correct = (value / targets for value in sums)
    perplexity = math.exp(entropy) if entropy < 700 else math.inf
    return {"loss": loss, "accuracy": correct, "perplexity": perplexity}


@torch.no_grad()
def evaluate(engine: Engine, work: Work) -> list[float]:
    engine.objective.eval()
    try:
        return ranks.total(torch.stack([engine.evaluate(batch) for batch in work.batches]).sum(0))
    finally:
        engine.objective.train()


def validate(
    engine: Engine,
    examples: Examples,
    limit: int,
    device: torch.device,
    interrupted: Callable[[], bool],
) -> dict[str, float] | None:
    """None if it was interrupted: a long validation must not hold up a stop."""
    sums, targets, size = np.zeros(3), 0, VALIDATION_ROUND * ranks.count()
    for start in range(0, len(examples), size):
        if start and interrupted():
            return None
        some = [examples.get(index) for index in range(start, min(start + size, len(examples)))]
        work = divide(engine, some, limit, device)
        sums += evaluate(engine, work)
        targets += work.targets
    return {f"val_{name}": value for name, value in scores(sums.tolist(), targets).items()}
