"""Compile the layers and the loss once, for all shapes, and prove them against the eager code."""

import logging
import math
import os
import time

import torch
import torch._functorch.config

from tuneline.runs.caches import cache_folder
from tuneline.training import loss, probe, ranks
from tuneline.training.engines.engine import Engine, Setup

log = logging.getLogger(__name__)

OPTIONS = {"fallback_random": True}  # Dropout draws as in eager code, so the two can be compared.
# The backward pass computes norms and activations again, rather than have them kept.
RECOMPUTED = ("materialized_backward", "used_far_apart", "long_fusible_chains")


def _keep_cache() -> None:
    """By default the cache is in the node's temporary folder, and the next job lacks it."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("compiled"))


def _trial(engine: Engine, setup: Setup) -> tuple[float, float]:
    """Loss and gradient norm on a made-up batch.

    The compiler shapes its loops by the first sizes that it sees. Seeing the same ones at every
    start keeps a resumed run on the same kernels, and so on the same bytes.
    """
    objective = engine.objective
    lengths = [min(n, setup.base.context_length or n) for n in (101, 83, 71)]
    group = objective.groups(probe.made_up(objective.model, lengths, shared=3), 10_000)[0]
    torch.manual_seed(0)
    try:
        sums = engine.accumulate(objective.batch(group).to(setup.device), 1.0, last=True)
        return ranks.total(sums)[0], engine.gradient_norm()
    finally:
        engine.discard()


def turn_off(engine: Engine) -> None:
    engine.objective.compiled, engine.objective.workshop.kernel = {}, loss.loss_and_slope


def turn_on(engine: Engine, setup: Setup) -> bool:
    """False, with the reason logged, if the run has to do without."""
    objective, began = engine.objective, time.monotonic()
    if objective.compiled:
        return True
    log.info("Compiling the model's layers.")
    _keep_cache()
    # Two sizes that are equal by chance would be taken as equal for ever, and compiled again.
    torch.fx.experimental._config.use_duck_shape = False
    for ban in RECOMPUTED:
        setattr(torch._functorch.config, f"ban_recompute_{ban}", False)
    eager = _trial(engine, setup)
    forwards = objective.layer_forwards
    if "last_layer" in objective.tuning.parts:
        forwards = forwards[:-1]  # It differs from the rest, and would double the wait.
    objective.compiled = {
        index: torch.compile(forward, dynamic=True, options=OPTIONS)
        for index, forward in enumerate(forwards)
    }
    objective.workshop.kernel = torch.compile(loss.loss_and_slope, dynamic=True, options=OPTIONS)
    try:
        pairs = zip(_trial(engine, setup), eager, strict=True)
        same = all(math.isclose(a, b, rel_tol=probe.TOLERANCE[setup.dtype]) for a, b in pairs)
        objection = None if same else "the result differs from the plain path's"
    except Exception as error:  # No compiler, or code that it cannot handle.
        objection = str(error).strip().partition("\n")[0] or type(error).__name__
    if objection:
        log.info("Not compiling: %s", objection)
        turn_off(engine)
    else:
        log.info("Compiled in %.0f s.", time.monotonic() - began)
    return not objection
