"""Residual vector quantisation (RVQ): each codebook of a group quantises what the earlier ones left."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import cobia as cb
from cobia.models.io.weights import Parameter
from cobia.models.mimi.config import Architecture

_LEAST_USAGE = 1e-5  # As in transformers.


class Group(NamedTuple):
    input_proj: cb.Tensor  # From the codec's width to the codebooks'.
    output_proj: cb.Tensor
    entries: cb.Tensor  # (codebooks, codebook size, codebook width)
    offsets: cb.Tensor  # -|entry|^2 / 2. With that bias, the nearest entry has the greatest product.


class Quantizer:
    """`parameter` gives at least float32, which the search needs. Decoding gives `dtype`."""

    def __init__(self, a: Architecture, parameter: Parameter, dtype: Any) -> None:
        counts = {"semantic": a.semantic_codebooks, "acoustic": a.codebooks - a.semantic_codebooks}
        self._groups = [_load_group(a, parameter, *each) for each in counts.items()]
        # With the entries projected beforehand, decoding is one look-up and one sum for any number of codes.
        self._vectors = cb.cat(
            [cb.linear(group.entries, group.output_proj).to(dtype) for group in self._groups]
        )

    def encode(self, x: cb.Tensor, count: int) -> cb.Tensor:
        """From `(B, width, T)` to the first `count` codes of each frame, `(B, count, T)`."""
        codes: list[cb.Tensor] = []
        for input_proj, _, entries, offsets in self._groups:
            residual = cb.linear(x.transpose(1, 2).to(input_proj.dtype), input_proj)
            for index in range(min(len(entries), count - len(codes))):
                codes.append(cb.argmax(cb.linear(residual, entries[index], offsets[index]), -1))
                residual = residual - cb.embedding(codes[-1], entries[index])
        return cb.stack(codes, 1)

    def decode(self, codes: cb.Tensor) -> cb.Tensor:
        batch, count, _ = codes.shape
        vectors = self._vectors[:count].expand(batch, -1, -1, -1)
        index = codes[..., None].expand(-1, -1, -1, vectors.shape[-1])
        return cb.sum(cb.gather(vectors, 2, index), 1).transpose(1, 2)


def _load_group(a: Architecture, parameter: Parameter, kind: str, count: int) -> Group:
    prefix = f"quantizer.{kind}_residual_vector_quantizer"

    def stacked(name: str, *shape: int) -> cb.Tensor:
        return cb.stack([parameter(f"{prefix}.layers.{n}.codebook.{name}", shape) for n in range(count)])

    usage = cb.clamp(stacked("cluster_usage", a.codebook_size), min=_LEAST_USAGE)
    entries = stacked("embed_sum", a.codebook_size, a.codebook_width) / usage[..., None]
    if a.codebook_width == a.width:  # Then the checkpoint has no projections.
        input_proj = output_proj = cb.asarray(np.eye(a.width), entries.dtype, entries.device)
    else:
        input_proj = parameter(f"{prefix}.input_proj.weight", (a.codebook_width, a.width, 1))[..., 0]
        output_proj = parameter(f"{prefix}.output_proj.weight", (a.width, a.codebook_width, 1))[..., 0]
    return Group(input_proj, output_proj, entries, cb.sum(cb.square(entries), -1) / -2)
