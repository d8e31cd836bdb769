"""What every rank does: build or restore the training state, then train stage after stage."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

import torch

from tuneline.checkpoints.store import Saved, Store, folder_name
from tuneline.config.schema import Config, Stage
from tuneline.data.order import Order
from tuneline.data.prepare import Prepared
from tuneline.errors import DataError, Refused
from tuneline.models.base import Base, open_base
from tuneline.models.load import empty_model, probe_model
from tuneline.runs import metrics
from tuneline.runs.folder import RunFolder
from tuneline.runs.hardware import Hardware
from tuneline.slurm.deadline import job_end
from tuneline.training import devices, memory, probe, progress, ranks, record, resume, stopping
from tuneline.training.engines.choice import build_engine
from tuneline.training.engines.engine import Setup
from tuneline.training.handover import earlier_stage
from tuneline.training.journal import Journal
from tuneline.training.loop import Loop
from tuneline.training.loss import Squash
from tuneline.training.objective import PARTS, Tuning
from tuneline.training.plan import Plan, plan
from tuneline.training.position import Position
from tuneline.training.trackers import tracking
from tuneline.training.tuner import Tuner

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def train(config: Config, run: RunFolder, confirm: Callable[[], None]) -> None:
    """Train to the end and write the train receipt, or raise Paused at a checkpoint."""
    hardware = devices.detect(config.train)
    hardware = replace(
        hardware, nodes=max(1, ranks.count() // hardware.processes_per_node(config.train))
    )
    device = devices.claim(config.train, hardware)
    base = open_base(resume.pinned(config))
    stages = config.stages_to_train()
    prepared = {stage.name: base.prepare(stage) for stage in stages}
    DataError.raise_for(finding for data in prepared.values() for finding in data.findings)
    orders = {stage.name: Order(prepared[stage.name].train, stage.train) for stage in stages}
    before = ranks.decided_by_first(lambda: resume.record_to_continue(run))
    Refused.raise_for(resume.differences(config, base, prepared, before) if before else [])

    store = Store(run.checkpoints, config.checkpoint.keep, confirm)
    saved = store.newest()
    at = Position(**saved.facts) if saved else Position(stages[0].name)
    choices = ranks.decided_by_first(lambda: _choices(config, base, prepared, hardware, before))
    shape = memory.Shape.of(empty_model(config, base))
    tuning = Tuning(tuple(choices["parts"]), Squash(**choices["squash"]))
    setup = Setup(config, base, device, DTYPES[choices["precision"]], tuning)
    plans = ranks.decided_by_first(
        lambda: {s.name: _plan(s, shape, hardware, prepared, orders, choices) for s in stages}
    )
    engine = build_engine(setup)
    engine.objective.train()
    held = ranks.gather({"rank": ranks.rank(), "parameters_held": engine.parameters_held()})

    facts = record.with_ends(record.describe(config, base, prepared, orders), at.ends)
    starts = [*(before["starts"] if before else []), record.start(at.step, ranks.count())]
    size, background = ranks.decided_by_first(
        lambda: _saving(config, shape, hardware, plans[at.stage])
    )
    request = stopping.Request()
    journal = Journal(
        config, run, engine, store, device, confirm, request, job_end(), size, background, at.step
    )
    with ExitStack() as stack:
        stack.enter_context(stopping.handled(request))
        shown = None
        if ranks.rank() == 0:
            confirm()
            run.write_record({**facts, "choices": choices, "ranks": held, "starts": starts})
            run.freeze(config)
            metrics.rewind(run.metrics, at.lines)
            _announce(choices, at)
            journal.listeners.append(stack.enter_context(tracking(config, run, at.step)))
            shown = stack.enter_context(progress.display(at.step, facts["total_steps"]))
            journal.listeners.append(shown.show)
        for stage in stages[[stage.name for stage in stages].index(at.stage) :]:
            if stage.name != at.stage:
                at = at.next_stage(stage.name)
            data, order = prepared[stage.name], orders[stage.name]
            engine.start_stage(stage.train)
            if source := saved or (None if at.step else earlier_stage(config)):
                _restore(journal, source, optimizer=source is saved)
                saved = None
            tuner = Tuner(run, stage, setup, engine, plans[stage.name], _longest(data))
            loop = Loop(stage, data, order, engine, tuner, journal, at)
            if not loop.finished():
                tuner.apply()
            loop.run()
            if shown and (facts := run.record() or {}):
                facts = record.with_ends(facts, {**at.ends, at.stage: at.step})
                run.write_record(facts)
                shown.total = facts["total_steps"]
        if ranks.rank() == 0:
            planned = sum(order.total_steps for order in orders.values())
            run.write_receipt("train", _receipt(config, at, planned, starts[0]["time"]))


def _longest(data: Prepared) -> int:
    parts = (data.train, data.validation)
    return max(int(examples.lengths.max()) for examples in parts if examples is not None)


def _choices(
    config: Config,
    base: Base,
    prepared: Mapping[str, Prepared],
    hardware: Hardware,
    before: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """A resumed run keeps its choices. On another kind of device it keeps only its precision."""
    kept = before["choices"] if before else {"precision": hardware.precision(config.train)}
    where = {"device": hardware.device, "tuned": config.train.tuned}
    if where.items() <= kept.items():
        return kept
    tuning, precision = Tuning(), kept["precision"]
    if config.train.tuned:
        longest = max(map(_longest, prepared.values()))
        device = torch.device(hardware.device)
        tuning = probe.choose(probe_model(config, base), longest, device, DTYPES[precision])
    return {**where, "precision": precision, **asdict(tuning), "stages": {}}


def _plan(
    stage: Stage,
    shape: memory.Shape,
    hardware: Hardware,
    prepared: Mapping[str, Prepared],
    orders: Mapping[str, Order],
    choices: Mapping[str, Any],
) -> Plan:
    data = prepared[stage.name]
    train = stage.train.model_copy(update={"precision": choices["precision"]})
    step_tokens = train.batch_tokens or int(train.batch_size * data.train.lengths.mean())
    fresh = plan(
        shape, train, hardware, _longest(data), step_tokens, orders[stage.name].total_steps
    )
    return record.kept_plan(choices, stage, fresh)


def _saving(
    config: Config, shape: memory.Shape, hardware: Hardware, plan: Plan
) -> tuple[int, bool]:
    """A checkpoint's size, and whether host memory can hold a copy to write in the background."""
    needed = memory.estimate(
        shape,
        config.train,
        hardware,
        precision=plan.precision,
        micro_tokens=plan.micro_tokens,
        checkpointing=plan.checkpointing,
    )
    return needed.checkpoint, memory.saves_in_background(config, needed, hardware)


def _restore(journal: Journal, source: Saved, *, optimizer: bool) -> None:
    # A stage's last checkpoint has only weights.
    optimizer = optimizer and any(name.startswith("optimizer/") for name in source.names())
    source.fill(journal.engine.pieces(optimizer))
    journal.engine.loaded()


def _announce(choices: Mapping[str, Any], at: Position) -> None:
    parts = ", ".join(PARTS[part] for part in choices["parts"])
    log.info(
        "%s on %s in %s, on the %s.",
        f"Continuing after step {at.step}" if at.step else "Training",
        choices["device"] + (f" with {ranks.count()} processes" if ranks.count() > 1 else ""),
        choices["precision"],
        f"tuned path: {parts}" if parts else "plain path",
    )


def _receipt(config: Config, at: Position, planned: int, started: str) -> dict[str, Any]:
    best = at.best_step if config.export.best else None
    return {
        "step": at.step,
        "total_steps": at.step,
        "stopped_early": at.step < planned,
        "checkpoint": folder_name(best or at.step),
        "loss": at.loss,
        "val_loss": at.best_loss if best else at.val_loss,
        "started": started,
    }
