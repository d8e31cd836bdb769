"""Causal attention inside each example of a flat pack, plugged into transformers' models."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tuneline.training.batches import Layout

NAME = "tuneline"
# Queries scored at once, and a third as many in a long example, whose scores would outgrow the
# cache. Scores are never kept, so memory is linear in length.
BLOCK = 288


def _blocks(query_ends: Tensor, key_ends: Tensor, window: int) -> Iterator[tuple[slice, slice]]:
    """Runs of queries, each with the keys that its last query and its first can see."""
    queries, keys = query_ends.tolist(), key_ends.tolist()
    for start, stop, first_key, last_key in zip(queries, queries[1:], keys, keys[1:], strict=False):
        most = BLOCK if last_key - first_key <= 2 * BLOCK else BLOCK // 3
        count = -(-(stop - start) // most)
        edges = [start + (stop - start) * n // count for n in range(count + 1)]
        for low, high in zip(edges, edges[1:], strict=False):
            end = last_key - (stop - high)
            begin = max(first_key, end - (high - low) - window + 1) if window else first_key
            yield slice(low, high), slice(begin, end)


@cache
def _future(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((size, size), -torch.inf, dtype=dtype, device=device).triu(1)[:, None]


def _weights(q: Tensor, k: Tensor, window: int, softcap: float) -> tuple[Tensor, Tensor | None]:
    """Softmax weights [kv heads, queries x group, keys], and the soft cap's slope."""
    heads, queries, group, _ = q.shape
    scores, slope = torch.bmm(q.flatten(1, 2), k.mT), None
    if softcap:
        slope = 1 - scores.div_(softcap).tanh_().square()
        scores.mul_(softcap)
    grid, keys = scores.view(heads, queries, group, -1), k.shape[1]
    grid[..., -queries:].add_(_future(BLOCK, q.dtype, q.device)[:queries, :, :queries])
    if window and keys > window:
        too_old = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        grid.masked_fill_(too_old.tril(keys - queries - window)[:, None], -torch.inf)
    return scores.softmax(-1), slope


def _kept(weights: Tensor, dropout: float, generator: torch.Generator) -> Tensor:
    return torch.empty_like(weights).bernoulli_(1 - dropout, generator=generator).div_(1 - dropout)


@torch.library.custom_op("tuneline::attend", mutates_args=())
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_ends: Tensor,
    key_ends: Tensor,
    seed: Tensor,
    window: int,
    softcap: float,
    dropout: float,
) -> Tensor:
    """q: [kv heads, tokens, group, d], already scaled. k, v: [kv heads, keys, d].

    An operator of its own, so that compiled code does not depend on where examples end.
    """
    out = q.new_empty(*q.shape[:3], v.shape[-1])
    generator = torch.Generator(q.device).manual_seed(int(seed))
    for queries, keys in _blocks(query_ends, key_ends, window):
        weights, _ = _weights(q[:, queries], k[:, keys], window, softcap)
        if dropout:
            weights *= _kept(weights, dropout, generator)
        out[:, queries] = torch.bmm(weights, v[:, keys]).unflatten(1, (-1, q.shape[2]))
    return out


@torch.library.custom_op("tuneline::attend_backward", mutates_args=())
def _attend_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_ends: Tensor,
    key_ends: Tensor,
    seed: Tensor,
    window: int,
    softcap: float,
    dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:
    d_out, d_q = d_out.contiguous(), q.new_empty(q.shape)
    d_k, d_v = (t.new_zeros(t.shape, dtype=torch.float32) for t in (k, v))
    generator = torch.Generator(q.device).manual_seed(int(seed))
    for queries, keys in _blocks(query_ends, key_ends, window):
        weights, slope = _weights(q[:, queries], k[:, keys], window, softcap)
        d_rows = d_out[:, queries].flatten(1, 2)
        d_weights, used = torch.bmm(d_rows, v[:, keys].mT), weights
        if dropout:
            kept = _kept(weights, dropout, generator)
            d_weights, used = d_weights.mul_(kept), weights * kept
        d_v[:, keys].add_(torch.bmm(used.mT, d_rows))
        d_scores = torch._softmax_backward_data(d_weights, weights, -1, q.dtype)
        if slope is not None:
            d_scores *= slope
        d_q[:, queries] = torch.bmm(d_scores, k[:, keys]).unflatten(1, (-1, q.shape[2]))
        d_k[:, keys].add_(torch.bmm(d_scores.mT, q[:, queries].flatten(1, 2)))
    return d_q, d_k.to(k.dtype), d_v.to(v.dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


attend.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[-1]))
_attend_backward.register_fake(lambda _, *args: tuple(t.new_empty(t.shape) for t in args[:3]))
attend.register_autograd(
    lambda ctx, d_out: (*_attend_backward(d_out, *ctx.saved_tensors, *ctx.settings), *[None] * 6),
    setup_context=_remember,
)


def _flash(q: Tensor, k: Tensor, v: Tensor, pack: Layout, scale: float, window: int) -> Tensor:
    """Flash attention aligns each example's last query with its last key, as the layout does."""
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has no grouped-query option.
    group = q.shape[0] // k.shape[0]
    k, v = (
        t.transpose(0, 1).index_select(0, pack.keys).repeat_interleave(group, 1) for t in (k, v)
    )
    bounds = (pack.query_ends, pack.key_ends, pack.longest, pack.longest)
    return varlen_attn(q.transpose(0, 1), k, v, *bounds, scale=scale, window_size=(window - 1, 0))


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    pack: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, d] in, [1, tokens, heads, d] out."""
    q, k, v = query[0].to(value.dtype), key[0].to(value.dtype), value[0]
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    window = sliding_window or 0
    if q.is_cuda and q.dtype == torch.bfloat16 and not (dropout or softcap):
        return _flash(q, k, v, pack, scale, window)[None], None
    q = (q * scale).unflatten(0, (k.shape[0], -1)).transpose(1, 2).contiguous()
    k, v = k.index_select(1, pack.keys), v.index_select(1, pack.keys)
    seed = torch.randint(2**62, ()) if dropout else torch.zeros((), dtype=torch.int64)
    out = attend(q, k, v, pack.query_ends, pack.key_ends, seed, window, softcap or 0.0, dropout)
    return out.transpose(0, 1).flatten(1, 2)[None], None


AttentionInterface.register(NAME, packed_attention)
