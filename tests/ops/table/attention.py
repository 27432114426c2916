"""Attention. The reference spells the masks out, and PyTorch does the rest."""

import math

import numpy as np
import torch

import cobia as cb
from tests.ops.records import Record, among, array, call


def reference(query, key, value, attn_mask=None, *, is_causal=False, **options):
    corner, window, lengths = (options.pop(name, None) for name in ("causal_corner", "window", "key_lengths"))
    queries, keys, ndim = query.shape[-2], key.shape[-2], max(query.ndim, key.ndim, value.ndim)
    lengths = torch.tensor(keys) if lengths is None else lengths.clamp(0, keys)
    lengths = lengths.reshape(-1, *[1] * (ndim - 1))
    column = torch.arange(keys)
    own = torch.arange(queries)[:, None] + (lengths - queries if corner == "bottom_right" else 0)
    seen = column < lengths
    if is_causal:
        seen = seen & (column <= own) & (column > own - (window or keys + queries))
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        seen, attn_mask = seen & attn_mask, None
    mask = torch.where(
        seen, torch.zeros((), dtype=torch.float64) if attn_mask is None else attn_mask, -math.inf
    )
    if not options.get("enable_gqa"):  # PyTorch's mask may not have dimensions that only the value has.
        query = query.expand(*torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value))), -1, -1)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)


def magnitude(query, key, value, *args, **options):
    """The size of the weighted values. Tensor cores take the weights rounded to the operands' dtype."""
    return reference(query, key, value.abs(), *args, **options)


def deltas(cotangent, query, key, value, *args, attention=reference, **options):
    """What each row's `cotangent . result` adds to the gradients of query and key, where it may cancel.

    In linear memory it comes from the result as that was rounded.
    """
    if not (cotangent.numel() and key.numel()):
        return {}
    delta = (cotangent * attention(query, key, value, *args, **options)).sum(-1, keepdim=True)
    options.pop("dropout_p", None)  # Delta meets the probabilities before any is dropped.
    sizes = key.detach().abs().requires_grad_()
    scale = options.get("scale", key.shape[-1] ** -0.5)
    by_query = (delta * scale).abs() * reference(query, key, sizes, *args, **options)
    (by_key,) = torch.autograd.grad((by_query * query.abs()).sum(), sizes)
    return {0: by_query.sum_to_size(query.shape), 1: by_key}


def heads(batch, count, length, size):
    """As a projection leaves them: the heads inside the positions."""
    return array(batch, count, length, size, order=(0, 2, 1, 3))


def lengths(*values, dtype=cb.int32):
    return array(len(values), fill=lambda *_: np.array(values), dtype=dtype)


def attend(batch, counts, sizes, depth, width=None, **options):
    """`counts` are those of the query and key heads, and `sizes` those of the queries and keys."""
    query = heads(batch, counts[0], sizes[0], depth)
    key, value = (array(batch, counts[1], sizes[1], size) for size in (depth, width or depth))
    return call(query, key, value, enable_gqa=counts[0] != counts[1], **options)


CAUSAL = {"is_causal": True}
CACHED = {"is_causal": True, "causal_corner": "bottom_right"}
SMALL = array(2, 3, 8), array(2, 5, 8), array(2, 5, 8)
SOME = array(2, 1, 40, 70, fill=among(0, 0, 0, 1), dtype=cb.bool)
ADDED = among(-np.inf, -1.5, 0, 2)

SAMPLES = [
    attend(2, (2, 2), (5, 9), 16),
    attend(2, (4, 2), (3, 9), 16, **CAUSAL).in_every_layout(cb.float16),
    # Decoding.
    attend(1, (8, 2), (1, 700), 64).also_in(cb.bfloat16),
    attend(1, (4, 1), (1, 300), 128, **CACHED, key_lengths=lengths(299)).only_in(cb.bfloat16),
    attend(3, (3, 1), (2, 400), 16, **CACHED, key_lengths=lengths(1, 390, 130)).also_in(cb.bfloat16),
    attend(3, (3, 1), (2, 40), 16, key_lengths=lengths(-3, 2**40, 0, dtype=cb.int64)).also_in(cb.bfloat16),
    attend(1, (6, 1), (4, 600), 16, **CACHED, window=300, key_lengths=lengths(555)).also_in(cb.bfloat16),
    # Many queries.
    attend(1, (2, 1), (150, 150), 16, **CAUSAL).also_in(cb.bfloat16, cb.float64),
    attend(1, (1, 1), (150, 70), 16, **CAUSAL, window=20).also_in(cb.bfloat16),
    attend(1, (1, 1), (150, 70), 16, **CACHED).also_in(cb.bfloat16),
    attend(1, (3, 1), (30, 700), 16, **CACHED, key_lengths=lengths(650)).also_in(cb.bfloat16),
    attend(1, (2, 2), (33, 70), 40, 24, scale=-0.3).also_in(cb.float16),
    attend(1, (1, 1), (460, 9), 16).only_in(cb.bfloat16),
    attend(1, (1, 1), (3, 70), 256).only_in(cb.bfloat16),
    attend(1, (2, 2), (7, 70), 35, 130).also_in(cb.float16),
    # Masks.
    attend(2, (2, 1), (40, 70), 16, attn_mask=SOME, **CAUSAL).also_in(cb.float16),
    attend(1, (4, 2), (3, 200), 16, attn_mask=array(4, 3, 200, fill=ADDED)).also_in(cb.bfloat16),
    call(*SMALL, array(5, fill=ADDED)),
    call(*SMALL, array(3, 1, fill=among(0, 1), dtype=cb.bool)),
    call(*SMALL, array(dtype=cb.bool, fill=among(1))),
    # Batch dimensions.
    call(array(3, 8), array(5, 8), array(5, 2), key_lengths=array(fill=among(4), dtype=cb.int64)),
    call(array(2, 1, 2, 3, 8), array(3, 1, 5, 8), array(2, 1, 1, 5, 8)).also_in(cb.float16),
    call(array(2, 1, 2, 3, 8), array(3, 1, 5, 8), array(2, 1, 2, 5, 8)),
    call(array(3, 8), array(5, 8), array(2, 5, 8)),
    call(array(4, 3, 8), *SMALL[1:], enable_gqa=True, key_lengths=lengths(5, 1, 2, 4)),
    # Empty.
    call(array(0, 3, 8), array(0, 5, 8), array(0, 5, 8)),
    call(array(2, 0, 8), *SMALL[1:]),
    call(SMALL[0], array(2, 0, 8), array(2, 0, 8)).also_in(cb.float16),
    call(array(2, 3, 0), array(2, 5, 0), SMALL[2], scale=1.0),
    call(*SMALL[:2], array(2, 5, 0)),
]
BAD = [
    (call(array(8), array(5, 8), array(5, 8)), ValueError, "at least 2 dimensions"),
    (call(array(3, 8), array(5, 8), array(5, 8), enable_gqa=True), ValueError, "at least 3 dimensions"),
    (call(array(2, 3, 7), *SMALL[1:]), ValueError, "the same head size"),
    (call(*SMALL[:2], array(2, 4, 8)), ValueError, "the same length"),
    (call(*SMALL[:2], array(2, 5, 8, dtype=cb.float16)), TypeError, "value is float16"),
    (call(array(4, 3, 8), *SMALL[1:]), ValueError, "do not broadcast"),
    (call(array(3, 3, 8), *SMALL[1:], enable_gqa=True), ValueError, "must divide the query heads"),
    (call(*SMALL, array(3, 4)), ValueError, "attn_mask of shape (3, 4)"),
    (call(*SMALL, array(2, 2, 3, 5)), ValueError, "does not broadcast to the scores'"),
    (call(*SMALL, array(3, 5, dtype=cb.int32)), TypeError, "attn_mask must be bool"),
    (call(*SMALL, dropout_p=1.1), ValueError, "dropout_p must be between 0 and 1"),
    (call(*SMALL, scale="1"), TypeError, "scale must be a number"),
    (call(*SMALL, window=2), ValueError, "need is_causal=True"),
    (call(*SMALL, causal_corner="bottom_right"), ValueError, "need is_causal=True"),
    (call(*SMALL, **CAUSAL, window=0), ValueError, "window must be positive"),
    (call(*SMALL, **CAUSAL, causal_corner="left"), ValueError, "got 'left'"),
    (call(*SMALL, key_lengths=lengths(1, 2, 3)), ValueError, "got shape (3,)"),
    (call(*SMALL, key_lengths=array(2)), TypeError, "int32 or int64"),
]

RECORDS = [
    Record(
        "scaled_dot_product_attention",
        SAMPLES,
        BAD,
        reference=reference,
        terms=magnitude,
        rounds_terms=True,
        gradient_terms=deltas,
    )
]
