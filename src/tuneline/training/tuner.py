"""Put a stage's plan into effect, record it, and shrink it when memory runs out."""

import logging
from dataclasses import dataclass, replace

import torch

from tuneline.config.schema import Stage
from tuneline.config.train import Train
from tuneline.errors import TunelineError
from tuneline.runs.folder import RunFolder
from tuneline.training import allocator, compiling, ranks, record
from tuneline.training.engines.engine import Engine, Setup
from tuneline.training.plan import Plan

log = logging.getLogger(__name__)


def smaller(current: Plan, train: Train, longest: int) -> Plan | None:
    """What to try after running out of memory, if anything is left to try."""
    if current.micro_tokens > longest:
        return replace(current, micro_tokens=max(current.micro_tokens // 2, longest))
    if not current.checkpointing and train.activation_checkpointing == "auto":
        return replace(current, checkpointing=True)
    return None


@dataclass
class Tuner:
    run: RunFolder
    stage: Stage
    setup: Setup
    engine: Engine
    plan: Plan
    longest: int

    @property
    def micro_tokens(self) -> int:
        return self.plan.micro_tokens

    @property
    def device(self) -> torch.device:
        return self.setup.device

    def apply(self) -> None:
        self.engine.objective.checkpointing = self.plan.checkpointing
        if not (self.plan.compile and compiling.turn_on(self.engine, self.setup)):
            compiling.turn_off(self.engine)
            self.plan = replace(self.plan, compile=False)
        if ranks.rank() == 0:
            record.keep_plan(self.run, self.stage, self.plan)

    def shrink(self) -> None:
        """With several ranks, one's retry would hang the rest: the launcher starts all again."""
        plan = smaller(self.plan, self.stage.train, self.longest)
        if plan is None:
            raise allocator.too_little_memory(self.device.type == "cuda")
        self.plan = plan
        record.keep_plan(self.run, self.stage, plan)
        how = " and activation checkpointing" if plan.checkpointing else ""
        message = f"Out of memory. Going on with packs of {plan.micro_tokens} tokens{how}."
        if ranks.count() > 1:
            raise TunelineError(message, id="smaller-packs")
        log.warning(message)
        self.engine.discard()
        self.engine.objective.checkpointing = plan.checkpointing
        allocator.release_memory()
