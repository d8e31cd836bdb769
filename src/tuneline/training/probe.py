"""Compare each tuned part with the plain path on the user's own model, and keep what matches."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tuneline.data.examples import Example
from tuneline.models.forward import logits_in
from tuneline.training import adapters, dropout, layers
from tuneline.training.loss import Squash
from tuneline.training.objective import (
    PARTS,
    Objective,
    Tuning,
    balances_experts,
    written_out_gelus,
)

log = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
WINDOW = 6  # Shorter than the made-up examples, so that a window cannot pass unnoticed.


def made_up(model: PreTrainedModel, lengths: Sequence[int], shared: int) -> list[Example]:
    """Seeded examples with one prefix. Training on the prefix too shows a wrong share of it."""
    chance = np.random.default_rng(0)
    config = model.config.get_text_config()
    vocabulary = min(getattr(config, "vocab_size", 64), 1000)
    ordinary = (min(8, vocabulary // 2), vocabulary)
    prefix, examples = chance.integers(*ordinary, shared), []
    for length in lengths:
        ids = np.concatenate([prefix, chance.integers(*ordinary, length - shared)])
        trained = np.arange(length) >= length // 2
        trained[2] = True
        answer = ids[length // 2 :] if model.config.is_encoder_decoder else None
        examples.append(Example(input_ids=ids, trained=trained, source="probe", target_ids=answer))
    return examples


def _shorten_windows(model: PreTrainedModel, longest: int) -> None:
    for holder in (model.config.get_text_config(), *model.modules()):
        for name in ("sliding_window", "attention_chunk_size", "window_size"):
            window = getattr(holder, name, None)
            if type(window) is int and 0 < window < longest:
                setattr(holder, name, WINDOW)


def _rope_depends_on_length(model: PreTrainedModel, longest: int) -> bool:
    """Then a long example would change the positions of the others in its pass."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("dynamic", "longrope"):
        return False
    return longest > rope.get("original_max_position_embeddings", config.max_position_embeddings)


@torch.no_grad()
def _squash(objective: Objective, example: Example) -> Squash:
    """Feed known values through whatever follows the head, and see what comes out."""
    ramp = torch.tensor([2.0**-12, 2.0**40, -90.0, -11.0, -1.0, 0.5, 3.0, 40.0])
    head = objective.model.get_output_embeddings()
    with layers.replaced_forward(head, lambda _: ramp.clone().view(1, 1, -1)):
        seen = logits_in(objective.call_model(objective.batch([example]))).flatten()
    squash = Squash(float(seen[0] / ramp[0]), float(seen[1]) if seen[1] < 2.0**20 else 0.0)
    torch.testing.assert_close(squash(ramp), seen, rtol=1e-5, atol=0)
    return squash


def _measure(objective: Objective, examples: list[Example], tuning: Tuning) -> list[Tensor]:
    """The loss, and for each parameter its gradient summed along every row."""
    objective.tuning = tuning
    objective.zero_grad()
    device = next(objective.parameters()).device
    total = torch.zeros(1, device=device)
    for group in objective.groups(examples, 10_000):
        loss, _ = objective(objective.batch(group).to(device), 1.0)
        loss.backward()
        total += loss.detach()
    gradients = [p.grad for p in objective.parameters() if p.grad is not None]
    # Weighted sums: plain ones cancel exactly behind a softmax or a layer norm.
    waves = [torch.arange(g.shape[-1] if g.ndim else 1, device=device).cos() for g in gradients]
    digests = [
        g.float() @ w if g.ndim > 1 else g.float() for g, w in zip(gradients, waves, strict=True)
    ]
    return [total, torch.cat([digest.flatten() for digest in digests])]


def _objection(
    attempt: Callable[[], list[Tensor]], plain: list[Tensor], limit: float
) -> str | None:
    try:
        pairs = zip(attempt(), plain, strict=True)
        gaps = [float((found - expected).norm() / expected.norm()) for found, expected in pairs]
    except Exception as error:  # Any model's code may run here, and may fail in any way.
        log.debug("A tuned part failed in the probe.", exc_info=True)
        return f"this model cannot run it ({type(error).__name__})"
    if all(gap <= limit for gap in gaps):
        return None
    return f"it differs from the plain path (loss by {gaps[0]:.0e}, gradient by {gaps[1]:.0e})"


def choose(
    model: PreTrainedModel, longest: int, device: torch.device, dtype: torch.dtype
) -> Tuning:
    """`model` is a throwaway copy in fp32 on the CPU, which may have fewer layers."""
    _shorten_windows(model, longest)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At zero it would hide every gradient of its adapter's other half.
            parameter.data.normal_(0, 0.02, generator=torch.Generator().manual_seed(0))
    objective = Objective(model, Tuning()).eval()
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 16
    examples = made_up(model, [max(5, min(n, context)) for n in (11, 14, 9)], shared=3)
    plain, kept = _measure(objective, examples, Tuning()), Tuning()

    def keep(part: str) -> bool:
        nonlocal kept
        trial = replace(kept, parts=(*kept.parts, part))

        def attempt() -> list[Tensor]:
            nonlocal trial
            if part == "head":
                trial = replace(trial, squash=_squash(objective, examples[0]))
            return _measure(objective, examples, trial)

        if objection := _objection(attempt, plain, TOLERANCE[torch.float32]):
            log.info("Not using %s: %s.", PARTS[part], objection)
        else:
            kept = trial
        return not objection

    keep("head")
    if written_out_gelus(model):
        keep("gelu")
    if adapters.adapted(model):
        keep("adapters")
    if device.type == "cpu" and dropout.replaceable(model):
        # Its masks are other random numbers, so there is nothing to compare.
        kept = replace(kept, parts=(*kept.parts, "dropout"))
    if _rope_depends_on_length(model, longest):
        log.info("Not using %s: this model's positions depend on length.", PARTS["packing"])
        return kept
    unpacked = kept
    # Without flash attention, a GPU is faster on padded batches than on an example at a time.
    packs = not model.config.is_encoder_decoder and (device.type, dtype) != ("cuda", torch.float32)
    if packs and keep("packing"):
        if not balances_experts(model):
            keep("prefix")
            keep("last_layer")
        if device.type == "cpu" or _holds_on_device(objective, examples, kept, device, dtype):
            return kept
        kept = unpacked
        objective.to("cpu", torch.float32)
        plain = _measure(objective, examples, Tuning())
    keep("batching")
    return kept


def _holds_on_device(
    objective: Objective,
    examples: list[Example],
    tuning: Tuning,
    device: torch.device,
    dtype: torch.dtype,
) -> bool:
    """An accelerator has attention kernels of its own."""
    objective.zero_grad()
    objective.to(device, dtype)
    plain = _measure(objective, examples, Tuning())
    objection = _objection(lambda: _measure(objective, examples, tuning), plain, TOLERANCE[dtype])
    if objection:
        log.info("Not using %s on %s: %s.", PARTS["packing"], device.type, objection)
    return not objection
