"""Quantised checkpoints as they are published: fp8, compressed-tensors, AWQ and GPTQ.

config.json says how to read a layer, and the tensors that are stored say whether it is quantised at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import cobia as cb
from cobia.core.errors import ArgumentError, FileFormatError
from cobia.models.io.config import MAX_SIZE, Config, is_count
from cobia.models.io.weights import FP8, Weights

Shape = tuple[int, int]
Order = np.ndarray[Any, Any]

_SCALES = ("F16", "BF16", "F32")
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Where in a word each of eight consecutive codes is.
_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")


class Matrix(NamedTuple):
    """A linear layer's weight."""

    weight: cb.Tensor | cb.QuantizedWeight
    order: Order | None = None  # The input feature of each column, if they were sorted into their groups.


class _Layer(NamedTuple):
    weights: Weights
    prefix: str
    shape: Shape

    def has(self, name: str) -> bool:
        return f"{self.prefix}.{name}" in self.weights

    def load(self, name: str, shape: Sequence[int], *dtypes: str) -> cb.Tensor:
        return self.weights.as_stored(f"{self.prefix}.{name}", tuple(shape), dtypes)

    def stored(self, name: str) -> tuple[str, tuple[int, ...]]:
        return self.weights.describe(f"{self.prefix}.{name}")

    def blocks(self, block: Shape) -> Shape:
        return -(-self.shape[0] // block[0]), -(-self.shape[1] // block[1])

    def table(self, name: str, block: Shape, *dtypes: str) -> cb.Tensor:
        """A value for each block. A single one may be stored with any rank."""
        shape, found = self.blocks(block), self.stored(name)[1]
        return self.load(
            name, found if math.prod(found) == math.prod(shape) == 1 else shape, *dtypes
        ).reshape(shape)

    def fp8(self, scales: cb.Tensor, block: Shape) -> Matrix:
        codes = self.load("weight", self.shape, FP8)
        return Matrix(self._weight(codes, scales, None, "fp8", block))

    def integers(
        self,
        codes: cb.Tensor,
        scales: cb.Tensor,
        zero_points: cb.Tensor | None,
        bits: int,
        block: Shape,
        groups: str,
    ) -> Matrix:
        """`codes` and `zero_points` are unsigned. The tensor `groups` may have each column's group."""
        order = self._order(groups, block[1]) if self.has(groups) else None
        if order is not None:
            codes = cb.index_select(codes, 1, cb.asarray(order, device=codes.device))
        offset = 128 if bits == 8 else 0
        if zero_points is not None:
            is_central = (zero_points == 1 << bits - 1).all()  # Then the kernels need not read them.
            zero_points = None if is_central else (zero_points - offset).to(cb.int8).contiguous()
        codes = (codes - offset).to(cb.int8)
        return Matrix(self._weight(codes, scales.contiguous(), zero_points, f"int{bits}", block), order)

    def _weight(
        self, codes: cb.Tensor, scales: cb.Tensor, zero_points: cb.Tensor | None, scheme: str, block: Shape
    ) -> cb.QuantizedWeight:
        try:
            return cb.QuantizedWeight.from_codes(codes, scales, zero_points, scheme=scheme, block=block)
        except ArgumentError as error:
            raise FileFormatError(f"{self.weights}: in {self.prefix}, {error.args[0]}") from None

    def _order(self, name: str, size: int) -> Order | None:
        """GPTQ's activation order scatters each group's columns. Sorting them makes groups blocks again."""
        groups = self.load(name, self.shape[1:], "I32", "I64").numpy()
        in_order, order = np.arange(len(groups)) // size, np.argsort(groups, kind="stable")
        if np.array_equal(groups, in_order) or (groups == -1).all():  # compressed-tensors' mark for none.
            return None
        if not np.array_equal(groups[order], in_order):
            raise self.fault(name, f"does not put the columns in groups of {min(size, len(groups))}")
        return order

    def fault(self, name: str, what: str) -> FileFormatError:
        return self.weights.fault(f"{self.prefix}.{name}", what)


def read_quantization(config: Config) -> Callable[[Weights, str, Shape], Matrix | None] | None:
    """If the checkpoint is quantised, what gives the layer of a name and shape. A plain layer gives None."""
    key = next(filter(config.__contains__, ("quantization_config", "compression_config")), None)
    if key is None:
        return None
    section = config.section(key)
    is_bitsandbytes = "quant_method" not in section and {"load_in_4bit", "load_in_8bit"} & set(section.keys)
    if is_bitsandbytes:  # Its first configs did not say so.
        raise FileFormatError(f"{config.path}: cobia reads {', '.join(_METHODS)}, but this is bitsandbytes")
    read = _METHODS[section.choice("quant_method", _METHODS)](section)
    return lambda *layer: read(_Layer(*layer))


def _fp8(config: Config) -> Callable[[_Layer], Matrix | None]:
    config.fixed("fmt", "e4m3")
    config.fixed("scale_fmt", "float")
    block = _block(config, "weight_block_size") if "weight_block_size" in config else (MAX_SIZE, MAX_SIZE)

    def read(layer: _Layer) -> Matrix | None:
        # Whatever its name, it multiplies.
        if (name := next(filter(layer.has, ("weight_scale_inv", "weight_scale")), None)) is None:
            return None
        return layer.fp8(layer.table(name, block, *_SCALES), block)

    return read


def _awq(config: Config) -> Callable[[_Layer], Matrix | None]:
    config.fixed("bits", 4)
    config.fixed("zero_point", True)
    for key in ("version", "format"):
        config.get(key, "gemm", lambda value: str(value).lower() == "gemm", "gemm")
    config.get("backend", "", lambda value: value != "llm-awq", "one with AutoAWQ's packing")
    block = 1, _group_size(config)

    def read(layer: _Layer) -> Matrix | None:
        if not layer.has("qweight"):
            return None
        (rows, columns), groups = layer.shape, layer.blocks(block)[1]
        codes, zero_points = (
            _unpack(layer.load(name, (count, -(-rows // 8)), "I32"), 4, rows, _AWQ_NIBBLES).T
            for name, count in (("qweight", columns), ("qzeros", groups))
        )
        return layer.integers(
            codes, layer.load("scales", (groups, rows), *_SCALES).T, zero_points, 4, block, "g_idx"
        )

    return read


def _gptq(config: Config) -> Callable[[_Layer], Matrix | None]:
    bits, block = _bits(config, "bits"), (1, _group_size(config))
    is_reordered = config.flag("desc_act", False)
    config.fixed("is_marlin_format", False)
    config.get("dynamic", {}, lambda value: not value, "empty, so that all layers are quantised alike")
    version = config.choice(
        "checkpoint_format" if "checkpoint_format" in config else "format", ("gptq", "gptq_v2"), "gptq"
    )
    # The first format takes 1 from each zero point, and a 0 borrows from its neighbour in the word.
    ones = 0xFFFFFFFF // (2**bits - 1) if version == "gptq" else 0

    def read(layer: _Layer) -> Matrix | None:
        if not layer.has("qweight"):
            return None
        (rows, columns), groups = layer.shape, layer.blocks(block)[1]
        codes = _unpack(layer.load("qweight", (_words(columns, bits), rows), "I32").T, bits, columns)
        zero_points = _unpack(
            layer.load("qzeros", (groups, _words(rows, bits)), "I32").to(cb.int64) + ones, bits, rows
        )
        scales = layer.load("scales", (groups, rows), *_SCALES)
        if is_reordered and groups > 1:
            layer.stored("g_idx")  # It raises if that is missing.
        return layer.integers(codes, scales.T, zero_points.T, bits, block, "g_idx")

    return read


class _Scheme(NamedTuple):
    """One of compressed-tensors' `config_groups`."""

    is_float: bool
    bits: int
    block: Shape
    is_symmetric: bool

    def fits(self, layer: _Layer) -> bool:
        (rows, columns), scales = layer.shape, layer.stored("weight_scale")[1]
        if layer.has("weight_packed"):
            fits = not self.is_float and layer.stored("weight_packed")[1] == (
                rows,
                _words(columns, self.bits),
            )
        else:
            fits = layer.stored("weight")[0] == (FP8 if self.is_float else "I8")
        return fits and (1, 1, *scales)[-2:] == layer.blocks(self.block)


def _compressed_tensors(config: Config) -> Callable[[_Layer], Matrix | None]:
    config.choice("format", _FORMATS)
    config.get("transform_config", {}, lambda value: not value, "empty: cobia applies no rotations")
    config.section("sparsity_config").fixed("format", "dense")
    groups = config.section("config_groups")
    config.limit("the number of config_groups", len(groups.keys), 4096)
    sections = [groups.section(key) for key in groups.keys]
    return partial(_read_compressed, {_scheme_of(each) for each in sections if "weights" in each})


def _scheme_of(group: Config) -> _Scheme:
    group.choice("format", _FORMATS, _FORMATS[0])
    weights = group.section("weights")
    is_float, bits = weights.choice("type", ("int", "float"), "int") == "float", _bits(weights, "num_bits")
    is_symmetric = weights.flag("symmetric", True)
    if is_float:
        weights.fixed("num_bits", 8)
        weights.fixed("symmetric", True)
    match weights.choice("strategy", ("tensor", "channel", "group", "block")):
        case "block":
            block = _block(weights, "block_structure")
        case "group":
            block = 1, _group_size(weights)
        case strategy:
            block = (1 if strategy == "channel" else MAX_SIZE), MAX_SIZE
    return _Scheme(is_float, bits, block, is_symmetric)


def _read_compressed(schemes: set[_Scheme], layer: _Layer) -> Matrix | None:
    """A group names its layers by regular expressions. The stored shapes tell as much, in bounded time."""
    if not layer.has("weight_scale") and not layer.has("weight_packed"):
        return None
    fitting = [each for each in schemes if each.fits(layer)]
    if len({tuple(map(min, each.block, layer.shape)) for each in fitting}) != 1:
        raise layer.fault(
            "weight_scale", f"and its weight fit {'several' if fitting else 'none'} of the config_groups"
        )
    is_float, bits, block, _ = fitting[0]
    (rows, columns), (tall, wide) = layer.shape, layer.blocks(block)
    scales = layer.table("weight_scale", block, *_SCALES)
    if is_float:
        return layer.fp8(scales, block)
    # Its integers are signed, and packing adds half their range.
    if layer.has("weight_packed"):
        codes = _unpack(layer.load("weight_packed", (rows, _words(columns, bits)), "I32"), bits, columns)
    else:
        codes, bits = layer.load("weight", layer.shape, "I8").to(cb.int32) + 128, 8
    zero_points, name = None, "weight_zero_point"
    if layer.has(name) or not any(each.is_symmetric for each in fitting):
        if layer.stored(name)[0] == "I32":
            zero_points = _unpack(layer.load(name, (_words(tall, bits), wide), "I32").T, bits, tall).T
        else:
            zero_points = layer.table(name, block, "I8").to(cb.int32) + (1 << bits - 1)
    return layer.integers(codes, scales, zero_points, bits, block, "weight_g_idx")


_METHODS = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}


def _unpack(words: cb.Tensor, bits: int, count: int, places: Sequence[int] = ()) -> cb.Tensor:
    """The first `count` fields of each row. They fill a word from its low end, or at `places`."""
    shifts = cb.asarray([bits * place for place in places or range(32 // bits)], words.dtype, words.device)
    fields: cb.Tensor = cb.bitwise_right_shift(words[..., None], shifts) & 2**bits - 1
    return fields.reshape(len(words), -1)[:, :count]


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _bits(config: Config, key: str) -> int:
    return int(config.get(key, None, lambda value: type(value) is int and value in (4, 8), "4 or 8"))


def _group_size(config: Config) -> int:
    size = config.get(
        "group_size", 128, lambda value: value == -1 or is_count(value), "a positive integer or -1"
    )
    return MAX_SIZE if size == -1 else int(size)


def _block(config: Config, key: str) -> Shape:
    def is_valid(value: Any) -> bool:
        return isinstance(value, list) and len(value) == 2 and all(map(is_count, value))

    rows, columns = config.get(key, None, is_valid, "two positive integers")
    return rows, columns
