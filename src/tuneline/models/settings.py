"""A model's config.json as plain values: overriding fields, and cutting it to fewer layers.

The publisher's own keys are kept, since transformers 5 rewrites some in ways that 4 misreads.
"""

import copy
import difflib
import inspect
from collections.abc import Mapping
from itertools import cycle, islice
from typing import Any

from tuneline.config.schema import merge
from tuneline.errors import ConfigError

Settings = dict[str, Any]

DEPTHS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks", "depth"),
    *("num_decoder_layers", "encoder_layers", "decoder_layers"),
)
CONTEXTS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length"),
    *("seq_length", "context_length", "block_size"),
)
# transformers 5 reads these into rope_parameters and keeps no field of their name.
ROPE = ("rope_theta", "rope_scaling", "partial_rotary_factor")


def text_part(settings: Settings) -> Settings:
    """The language model's settings inside a multimodal model's, else all of them."""
    return settings.get("text_config") or settings


def context_length(model_config: Any) -> int | None:
    lengths = (getattr(model_config.get_text_config(), name, None) for name in CONTEXTS)
    return next((length for length in lengths if isinstance(length, int) and length > 1), None)


def _fields(kind: Any) -> set[str]:
    return {
        name
        for ancestor in kind.__mro__[:-1]
        for name in inspect.signature(ancestor.__init__).parameters
    } - {"self", "args", "kwargs"} | {"tie_word_embeddings"}


def _set_depth(settings: Settings, key: str, depth: int) -> None:
    """Lists with an entry per layer follow the number of layers."""
    for name, value in settings.items():
        per_layer = isinstance(value, list) and len(value) == settings.get(key)
        if per_layer and ("layer" in name or "block" in name):
            settings[name] = list(islice(cycle(value), depth))
    settings[key] = depth


def _set_rope(settings: Settings, key: str, value: Any) -> None:
    """Keep a file's two spellings of its RoPE settings in agreement."""
    if key == "rope_parameters":
        for name in ROPE:
            if name != "rope_scaling" and name in settings:
                settings[key].setdefault(name, settings[name])
            settings.pop(name, None)
    elif isinstance(rope := settings.get("rope_parameters"), dict):
        if key == "rope_scaling":
            kept = {name: rope[name] for name in ROPE if name in rope}
            settings["rope_parameters"] = kept | (value or {"rope_type": "default"})
        else:
            rope[key] = value


def overridden(
    settings: Settings, overrides: Mapping[str, Any], kind: Any, code: str = ""
) -> Settings:
    """`settings` with `overrides`, which must be fields of `kind` or words in the model's code."""
    settings = copy.deepcopy(settings)
    known = _fields(kind) | settings.keys() | kind.attribute_map.keys()
    known |= set(ROPE) if "rope_parameters" in known else set()
    # Depths go first, so that a per-layer list given beside one is left as it is.
    for name, value in sorted(overrides.items(), key=lambda item: item[0] not in DEPTHS):
        key = kind.attribute_map.get(name, name)
        if "text_config" in settings and (key not in known or key in settings["text_config"]):
            settings["text_config"] = overridden(
                settings["text_config"], {name: value}, _text_kind(settings, kind), code
            )
            if key not in settings:
                continue
        if key not in known and key not in code:
            nearest = difflib.get_close_matches(name, sorted(known), n=1, cutoff=0)
            raise ConfigError(
                f"model.overrides.{name}: {kind.__name__} has no such field.",
                f"Did you mean {nearest[0]}?",
                id="model-override",
            )
        if key in DEPTHS and isinstance(value, int) and value > 0:
            _set_depth(settings, key, value)
        settings = merge(settings, {key: copy.deepcopy(value)})
        if key in (*ROPE, "rope_parameters") and (value or key == "rope_scaling"):
            _set_rope(settings, key, value)
    return settings


def _text_kind(settings: Settings, kind: Any) -> Any:
    return type(kind.from_dict(copy.deepcopy(settings)).get_text_config())


def with_fewer_layers(model_config: Any, layers: int) -> Any:
    """A copy with the first `layers` layers, or as many more as hold one of each kind."""
    model_config = copy.deepcopy(model_config)
    fields = vars(model_config.get_text_config())
    layers = max(layers, (fields.get("first_k_dense_replace") or 0) + 1)
    for key in DEPTHS:
        if not isinstance(depth := fields.get(key), int):
            continue
        plans = [v for k, v in fields.items() if isinstance(v, list) and "layer" in k]
        plans.append(getattr(model_config.get_text_config(), "layers_block_type", None) or [])
        firsts = [plan.index(kind) + 1 for plan in plans if len(plan) == depth for kind in plan]
        # Layers that borrow another's keys and values count from the end, so they cannot be cut.
        if not fields.get("num_kv_shared_layers"):
            _set_depth(fields, key, min(depth, max([layers, *firsts])))
    return model_config
