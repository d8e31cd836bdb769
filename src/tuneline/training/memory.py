"""How much memory and disk a run needs, from the model's shape alone."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from tuneline.config.schema import Config
from tuneline.config.train import Train
from tuneline.models.nf4 import Linear4bit
from tuneline.models.skeleton import tables
from tuneline.runs.hardware import Hardware
from tuneline.training.batches import KEPT_WEIGHTS
from tuneline.training.layers import layers as layers_of
from tuneline.training.loss import CHUNK_LOGITS

MB = 2**20
RUNTIME = 600 * MB  # Python, torch, transformers and a tokenizer, resident.
CUDA_HOST = 2000 * MB  # What the CUDA libraries add to a process's host memory.
CUDA_CONTEXT = 1000 * MB
ALLOCATOR_SLACK = 1.15
NF4_BYTES = 1 / 2 + 4 / 64  # Half a byte a weight, and a scale for every 64.
MOMENT_BYTES = {"adamw": 8, "paged_adamw_32bit": 8, "adamw_8bit": 2, "paged_adamw_8bit": 2}

# Tensors of its own width that autograd keeps for an activation written out of several operations.
_KEPT_BY_ACTIVATION = {"NewGELUActivation": 4, "FastGELUActivation": 6, "QuickGELUActivation": 2}


@dataclass(frozen=True)
class Shape:
    parameters: int
    trainable: int
    quantized: int
    active: int  # Parameters that multiply each token: no input embedding, no idle expert.
    largest: int  # Elements of the largest tensor.
    layers: int
    layer_parameters: int  # Of the largest layer.
    hidden: int
    vocabulary: int
    activations: int  # Numbers that the backward pass needs for one token, over all layers.
    heads: int  # Over all layers.
    drops_scores: bool  # With attention dropout, a CPU keeps the scores on the plain path.
    seq2seq: bool = False

    @classmethod
    def of(cls, model: nn.Module) -> "Shape":
        """The shape of a model on any device, `meta` included."""
        config = model.config.get_text_config()
        sizes = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
        packed = [part for part in model.modules() if isinstance(part, Linear4bit)]
        quantized = sum(part.in_features * part.out_features for part in packed)
        table = next(filter(None, tables(model)), None)
        matrix = table.weight if table else max(model.parameters(), key=Tensor.numel)
        vocabulary, hidden = len(matrix), matrix.shape[-1]
        layers = layers_of(model) or [model]
        top_k = getattr(config, "num_experts_per_tok", None) or 1
        matrices = [[*_matrices(layer, top_k)] for layer in layers]
        dropped = ("attention_dropout", "attn_pdrop", "dropout_rate")
        heads = (getattr(config, "num_attention_heads", None) or 0) * len(layers)
        seq2seq = bool(getattr(model.config, "is_encoder_decoder", False))
        stacks = 1 + seq2seq  # A token goes through the encoder or the decoder, not both.
        products = sum(a * b for layer in matrices for a, b in layer) + vocabulary * hidden
        return cls(
            parameters=sum(size for size, _ in sizes) + quantized,
            trainable=sum(size for size, trains in sizes if trains),
            quantized=quantized,
            active=products // stacks,
            largest=max(size for size, _ in sizes),
            layers=len(layers),
            layer_parameters=max(sum(map(Tensor.numel, layer.parameters())) for layer in layers),
            hidden=hidden,
            vocabulary=vocabulary,
            activations=sum(map(_activations, layers, matrices)) // stacks,
            heads=heads // stacks,
            drops_scores=any(getattr(config, name, 0) for name in dropped),
            seq2seq=seq2seq,
        )


def _matrices(layer: nn.Module, top_k: int) -> list[tuple[int, int]]:
    """The two widths of every matrix that one token goes through."""
    found = []
    for name, module in layer.named_modules():
        if "lora_" in name:
            continue  # An adapter keeps the input that its layer would have kept.
        if isinstance(module, nn.Linear | Linear4bit):
            found.append((module.in_features, module.out_features))
        elif not isinstance(module, nn.Embedding | nn.Conv1d):
            for weight in module.parameters(recurse=False):
                if weight.ndim >= 2:  # Three axes: a stack of experts.
                    found += [tuple(weight.shape[-2:])] * (top_k if weight.ndim == 3 else 1)
    return found


def _activations(layer: nn.Module, matrices: list[tuple[int, int]]) -> int:
    widest = max(map(max, matrices), default=0)
    kept = max(_KEPT_BY_ACTIVATION.get(type(part).__name__, 1) for part in layer.modules())
    # Unlike the fused LayerNorm, an RMSNorm keeps its normalised input as well.
    norms = [part for part in layer.modules() if type(part).__name__.endswith("RMSNorm")]
    normalised = sum(weight.numel() for norm in norms for weight in norm.parameters())
    return sum(map(sum, matrices)) + kept * widest + normalised


@dataclass(frozen=True)
class Memory:
    """Peak bytes of one process. On a CPU, `device` and `host` are the same memory."""

    device: int
    host: int
    checkpoint: int  # Bytes of one checkpoint on disk. A background save holds one more in memory.


def _state(shape: Shape, train: Train, processes: int, width: int) -> float:
    """Weights, gradients and moments that one process holds."""
    masters_and_moments = shape.trainable * (4 + MOMENT_BYTES[train.optimizer])
    gradients = 4 * shape.trainable
    plain = shape.parameters - shape.quantized
    working = width * (plain - (shape.trainable if width == 4 else 0))
    if train.parallel == "ddp" or processes == 1:
        return masters_and_moments + gradients + working
    sharded = (masters_and_moments + gradients) / processes
    if train.parallel == "zero2":
        return sharded + width * plain
    gathered = width * (2 * shape.layer_parameters + shape.vocabulary * shape.hidden)
    return sharded + working / processes + 2 * gathered  # With their gradients.


def estimate(
    shape: Shape,
    train: Train,
    hardware: Hardware,
    *,
    precision: str,
    micro_tokens: int,
    checkpointing: bool,
    longest: int = 0,
) -> Memory:
    """The peak of a step made of packs of `micro_tokens`, whose longest example is `longest`."""
    width = 2 if precision == "bf16" else 4
    processes = hardware.processes(train)
    per_token: float = shape.activations * width
    flash = hardware.device == "cuda" and not shape.drops_scores
    if train.tuned and not (flash or shape.seq2seq):
        per_token += shape.heads * min(longest, KEPT_WEIGHTS) * width
    elif hardware.device != "cuda" and shape.drops_scores:
        per_token += shape.heads * longest * 3 * 4  # Scores, dropout mask, their product.
    if checkpointing:
        per_token = per_token / shape.layers + shape.layers * shape.hidden * width
    chunk = max(CHUNK_LOGITS[hardware.device], 128 * shape.vocabulary)
    # A CPU takes the softmax of a chunk in slices, in place. Validation's chunks come on top.
    per_logit = width + 3 if train.tuned and hardware.device == "cpu" else 3 * 4
    logits = per_logit * min(micro_tokens * shape.vocabulary, chunk if train.tuned else math.inf)
    # The head's gradient waits for the embedding's before both are added to the sum.
    new_gradient = 2 * width * min(shape.largest, shape.trainable)
    passing = ALLOCATOR_SLACK * (micro_tokens * per_token + logits + new_gradient)
    held = _state(shape, train, processes, width) + NF4_BYTES * shape.quantized + passing
    checkpoint = shape.trainable * (4 + MOMENT_BYTES[train.optimizer])
    if hardware.device != "cuda":
        return Memory(int(RUNTIME + held), int(RUNTIME + held), checkpoint)
    if train.parallel in ("fsdp", "zero3") and processes > 1:
        loading = 4 * shape.largest
    else:
        loading = 4 * shape.trainable + width * (
            shape.parameters - shape.trainable - shape.quantized
        )
    host = RUNTIME + CUDA_HOST + loading + NF4_BYTES * shape.quantized
    return Memory(int(CUDA_CONTEXT + held), int(host), checkpoint)


def saves_in_background(config: Config, peak: Memory, hardware: Hardware) -> bool:
    """What `checkpoint.background` comes to: `auto` needs room for a copy of the state."""
    if config.checkpoint.background != "auto":
        return config.checkpoint.background
    used = peak.host * hardware.processes_per_node(config.train) + peak.checkpoint / hardware.nodes
    return used < 0.8 * (hardware.host_memory or 0)
