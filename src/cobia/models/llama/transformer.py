"""Llama's network, with the weight names that transformers uses."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import cobia as cb
from cobia.models.io.quantized import Matrix
from cobia.models.io.weights import Parameter, widened
from cobia.models.llama.config import Architecture
from cobia.models.llama.linear import Linear, side_by_side

Tables = tuple[cb.Tensor, cb.Tensor]  # The rotary embedding's cosines and sines.

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Layer(NamedTuple):
    attention_norm: cb.Tensor
    qkv: Linear
    head_norms: cb.Tensor | None  # (query, key and value heads, 1, head size). Those of values go unused.
    output: Linear
    mlp_norm: cb.Tensor
    gate_up: Linear  # One product, whose epilogue is `silu(gate) * up`.
    down: Linear


class Cache(NamedTuple):
    """The KV cache of a batch of sequences, and the rotations of as many positions."""

    # (layers, batch, rows, head size). The rows are the positions of each key head and then of each value
    # head, and last a step's queries. One kernel can then rotate all heads and store them.
    entries: cb.Tensor
    rotations: cb.Tensor  # (positions, 2, half a head): the cosines and the sines.


class Transformer:
    def __init__(
        self,
        architecture: Architecture,
        parameter: Parameter,
        quantize: str | None = None,
        quantized: Callable[[str, tuple[int, int]], Matrix | None] | None = None,
    ) -> None:
        """`quantize` is a scheme for each matrix as it arrives. `quantized` gives those stored in one."""
        self.architecture = a = architecture
        self.embedding = parameter(EMBEDDING, (a.vocabulary, a.width))
        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        self.wide = widened(self.dtype)

        def matrix(name: str, shape: tuple[int, int]) -> Matrix:
            if quantized and (stored := quantized(name, shape)):
                return stored
            name = f"{name}.weight"
            weight = self.embedding if name == HEAD and a.tied else parameter(name, shape)
            scheme = scheme_for(name, quantize)
            return Matrix(cb.quantize_weight(weight, scheme) if scheme else weight)

        self.layers = [
            _load_layer(a, parameter, matrix, f"model.layers.{index}") for index in range(a.layers)
        ]
        self.norm = parameter("model.norm.weight", (a.width,))
        head = matrix(HEAD.removesuffix(".weight"), (a.vocabulary, a.width))
        self.head = side_by_side([head], [None], self.device)
        self._frequencies = cb.asarray(np.array(a.frequencies), device=self.device)
        is_rotated = np.arange(a.heads + 2 * a.key_heads) < a.heads + a.key_heads
        self._is_rotated = cb.asarray(is_rotated[:, None, None], device=self.device)

    def new_cache(self, positions: int, batch: int = 1) -> Cache:
        a = self.architecture
        shape = (a.layers, batch, 2 * a.key_heads * positions + a.heads, a.head_size)
        entries = cb.zeros(shape, dtype=self.dtype, device=self.device)
        return Cache(entries, cb.stack(self._tables(positions), 1))

    def forward(self, ids: cb.Tensor) -> cb.Tensor:
        """The hidden states of whole sequences `(B, T)`."""
        return self._run(ids, self._tables(ids.shape[1]), self._attend)

    def extend(self, cache: Cache, ids: cb.Tensor, positions: cb.Tensor) -> cb.Tensor:
        """Enter `ids` in `cache` at `positions`, both `(B, T)`. Gives the last hidden state of each row.

        Positions are consecutive up to the last. Padding comes first, at any positions beyond that one.
        """
        a, capacity, angles = self.architecture, len(cache.rotations), cache.rotations[positions]
        heads = cb.arange(-a.heads, 2 * a.key_heads, device=self.device)[:, None]
        rows = cb.where(heads < 0, cache.entries.shape[2] + heads, heads * capacity + positions[:, None])
        attend = partial(self._attend_cached, cache.entries, rows, positions[:, -1] + 1)
        return self._run(ids, (angles[:, :, 0], angles[:, :, 1]), attend)[:, -1]

    def logits(self, hidden: cb.Tensor) -> cb.Tensor:
        return self.head(self._norm(hidden, self.norm))

    def _run(
        self, ids: cb.Tensor, tables: Tables, attend: Callable[[int, cb.Tensor], cb.Tensor]
    ) -> cb.Tensor:
        """`attend` may leave out the first positions, which later layers then do without."""
        a = self.architecture
        x = cb.embedding(ids, self.embedding)
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(self._norm(x, layer.attention_norm))
            qkv = qkv.reshape(*ids.shape, a.heads + 2 * a.key_heads, a.head_size).transpose(1, 2)
            # A step of decoding is mostly launches, so one kernel takes all heads.
            qk = qkv if layer.head_norms is None else self._norm(qkv, None) * layer.head_norms
            y = attend(index, cb.where(self._is_rotated, cb.rope(qk, *tables), qkv)).transpose(1, 2)
            x = x[:, x.shape[1] - y.shape[1] :] + layer.output(y.reshape(*y.shape[:2], a.heads * a.head_size))
            gate, up = layer.gate_up(self._norm(x, layer.mlp_norm)).chunk(2, -1)
            x = x + layer.down(cb.silu(gate) * up)
        return x

    def _attend(self, layer: int, qkv: cb.Tensor) -> cb.Tensor:
        a = self.architecture
        q, k, v = cb.split(qkv, [a.heads, a.key_heads, a.key_heads], 1)
        return self._attention(q, *_safe_to_mask(k, v))

    def _attend_cached(
        self, entries: cb.Tensor, rows: cb.Tensor, lengths: cb.Tensor, layer: int, qkv: cb.Tensor
    ) -> cb.Tensor:
        a, table, is_step = self.architecture, entries[layer], qkv.shape[2] == 1
        rows, new = (x[:, 0 if is_step else a.heads :] for x in (rows, qkv))
        table[cb.arange(len(table), device=self.device)[:, None, None], rows] = new
        q = table[:, -a.heads :, None] if is_step else qkv[:, : a.heads]
        kv = table[:, : -a.heads].reshape(len(table), 2 * a.key_heads, -1, a.head_size)
        q = q[:, :, -1:] if layer == a.layers - 1 else q  # Of the others, only keys and values are needed.
        return self._attention(q, kv[:, : a.key_heads], kv[:, a.key_heads :], lengths)

    def _attention(
        self, q: cb.Tensor, k: cb.Tensor, v: cb.Tensor, lengths: cb.Tensor | None = None
    ) -> cb.Tensor:
        return cb.scaled_dot_product_attention(
            q,
            k,
            v,
            is_causal=True,
            scale=self.architecture.scale,
            enable_gqa=True,
            causal_corner="bottom_right",
            key_lengths=lengths,
            window=self.architecture.window,
        )

    def _norm(self, x: cb.Tensor, weight: cb.Tensor | None) -> cb.Tensor:
        return cb.rms_norm(x, x.shape[-1:], weight, self.architecture.epsilon)

    def _tables(self, positions: int) -> Tables:
        return cb.rope_tables(self._frequencies, positions, dtype=self.wide)


def scheme_for(name: str, quantize: str | None) -> str | None:
    """The head's errors go straight into the logits, so it keeps 8 bits."""
    return "int8" if (name, quantize) == (HEAD, "int4") else quantize


def _load_layer(
    a: Architecture, parameter: Parameter, matrix: Callable[[str, tuple[int, int]], Matrix], prefix: str
) -> Layer:
    def norm(name: str, size: int = a.width) -> cb.Tensor:
        return parameter(f"{prefix}.{name}.weight", (size,))

    attention_norm = norm("input_layernorm")

    def linear(module: str, inputs: int, **outputs: int) -> Linear:
        sizes = {f"{module}.{name}_proj": size for name, size in outputs.items()}
        matrices = [matrix(f"{prefix}.{name}", (size, inputs)) for name, size in sizes.items()]
        biases = [
            parameter(f"{prefix}.{name}.bias", (size,)) if name in a.biased else None
            for name, size in sizes.items()
        ]
        return side_by_side(matrices, biases, attention_norm.device)

    queries, keys = a.heads * a.head_size, a.key_heads * a.head_size
    qkv, head_norms = linear("self_attn", a.width, q=queries, k=keys, v=keys), None
    if a.normalizes_heads:
        q, k = (norm(f"self_attn.{name}_norm", a.head_size) for name in "qk")
        head_norms = cb.cat([q.expand(a.heads, 1, -1), k.expand(2 * a.key_heads, 1, -1)])
    return Layer(
        attention_norm,
        qkv,
        head_norms,
        output=linear("self_attn", queries, o=a.width),
        mlp_norm=norm("post_attention_layernorm"),
        gate_up=linear("mlp", a.width, gate=a.mlp_width, up=a.mlp_width),
        down=linear("mlp", a.mlp_width, down=a.width),
    )


def _safe_to_mask(key: cb.Tensor, value: cb.Tensor) -> tuple[cb.Tensor, cb.Tensor]:
    """Keep a position's inf or NaN, such as that of padding, from the queries that do not see it.

    Attention replaces a masked score, but multiplies a masked value by 0. So a value that is not finite
    becomes 0, and its key NaN, which only the queries that see it get.
    """
    finite = cb.abs(value) < math.inf
    return cb.where(finite, key, math.nan), cb.where(finite, value, 0)
