"""Call any model for its logits, whatever its forward pass takes and returns."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def logits_in(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        return output["logits"]
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


def logits_of(model: Any, input_ids: Tensor, decoder_ids: Tensor | None = None) -> Tensor:
    """For unpadded rows. A seq2seq model's decoder reads `decoder_ids`, by default the input."""
    inputs: dict[str, Any] = {}
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = input_ids if decoder_ids is None else decoder_ids
    return logits_in(model(input_ids=input_ids, **inputs))


def sample_ids(vocab_size: int, context_length: int | None) -> Tensor:
    """One short row of ids from all over the vocabulary, the highest among them."""
    shape = (1, min(24, context_length or 24))
    ids = torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(0))
    ids[0, len(ids[0]) // 2] = vocab_size - 1
    return ids
