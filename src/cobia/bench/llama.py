"""A Llama's steps and prompts: cobia's network, and a compact PyTorch model with a static cache.

Each side tiles the same random values into weights on its own device, so only config.json is ever on disk.
A step takes tokens and then their positions in one tensor, and a prompt its tokens. Both pick the next token,
and return the logits. Where cobia's weights are quantised, the peer has their values in the case's dtype.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cobia as cb
from cobia.bench import data
from cobia.bench.data import Input, Shape, Upload
from cobia.models.io.config import Config
from cobia.models.llama.config import Architecture, read_architecture
from cobia.models.llama.decoder import chunks_of
from cobia.models.llama.transformer import EMBEDDING, HEAD, Cache, Transformer, scheme_for

CACHE = 512
LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
SMOLLM2_135M = LLAMA_1B | {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rope_theta": 100000.0,
}
_SMALL = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


class Workload(NamedTuple):
    """It is kept in config.json, beside the model's sizes."""

    rows: int = 1
    context: int = CACHE
    quantize: str | None = None

    def shrunk(self) -> Workload:
        return self._replace(rows=min(self.rows, 2), context=min(self.context, CACHE))

    @property
    def last_step(self) -> Input:
        return Input((2 * self.rows,), integers=(*range(42, 42 + self.rows), *[self.context - 1] * self.rows))

    @property
    def prompt(self) -> Input:
        return data.indices((self.context,), _SMALL["vocab_size"])


def write_config(
    folder: Path, small: bool, config: dict[str, object] = LLAMA_1B, workload: Workload | None = None
) -> None:
    workload = workload or Workload()
    config = config | _SMALL if small else config
    (folder / "config.json").write_text(
        json.dumps(config | {"workload": workload.shrunk() if small else workload})
    )


def keep_one_layer(folder: Path) -> None:
    """The peer compiles no more than that."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_hidden_layers": 1}))


def bytes_read(folder: Path, itemsize: int) -> float:
    """By a step: the matrices, the head among them, and the cache. Scales are not counted."""
    a, (rows, context, quantize) = _architecture(folder), _workload(folder)
    sizes = {None: itemsize, "int8": 1, "fp8": 1, "int4": 0.5}
    layer = 2 * a.head_size * a.width * (a.heads + a.key_heads) + 3 * a.width * a.mlp_width
    cache = 2 * a.key_heads * a.head_size * rows * context
    head = a.vocabulary * a.width * sizes[scheme_for(HEAD, quantize)]
    return a.layers * (layer * sizes[quantize] + cache * itemsize) + head


def _workload(folder: Path) -> Workload:
    return Workload(*Config(folder / "config.json").unchecked("workload"))


def _architecture(folder: Path) -> Architecture:
    return read_architecture(Config(folder / "config.json"))


def _weight(upload: Upload, name: str, shape: Shape) -> Any:
    scale = shape[-1] ** -0.5  # This keeps the size of a product's input.
    if name == EMBEDDING:
        scale = 1.0
    elif "down_proj" in name:
        scale /= 4  # Weak branches, as after training, so that rounding errors do not grow.
    values = data.make(Input(shape, scale=scale), zlib.crc32(name.encode()), upload)
    # The last norm stays centred on 0. Else the input's own logit would dwarf the rest, errors and all.
    return values + 1 if "layernorm" in name else values


def _entries(folder: Path, upload: Upload) -> Any:
    a, (rows, context, _) = _architecture(folder), _workload(folder)
    return data.make(Input((a.layers, rows, 2 * a.key_heads, context, a.head_size)), 0, upload)


def _cobia_model(folder: Path, upload: Upload) -> tuple[Callable[[cb.Tensor], cb.Tensor], Transformer, Cache]:
    """What follows the last layer, the network, and a full cache."""
    rows, context, quantize = _workload(folder)
    network = Transformer(_architecture(folder), partial(_weight, upload), quantize)
    chosen = upload(np.zeros(rows, np.int64))

    def leave(hidden: cb.Tensor) -> cb.Tensor:
        logits = network.logits(hidden)
        chosen.copy_(cb.argmax(logits, -1))
        return logits

    cache, entries = network.new_cache(context, rows), _entries(folder, upload)
    cache.entries[:, :, : -network.architecture.heads] = entries.reshape(
        *entries.shape[:2], -1, entries.shape[-1]
    )
    return leave, network, cache


def cobia_step(folder: Path, upload: Upload) -> Callable[[cb.Tensor], cb.Tensor]:
    leave, network, cache = _cobia_model(folder, upload)
    return lambda state: leave(network.extend(cache, *state.reshape(2, -1, 1)))


def cobia_prompt(folder: Path, upload: Upload) -> Callable[[cb.Tensor], cb.Tensor]:
    leave, network, cache = _cobia_model(folder, upload)
    positions = upload(np.arange(_workload(folder).context))

    def prefill(ids: cb.Tensor) -> cb.Tensor:
        for start, size in chunks_of(len(ids)):
            hidden = network.extend(cache, *(x[None, start : start + size] for x in (ids, positions)))
        return leave(hidden)

    return prefill


def torch_rope(x: Any, cos: Any, sin: Any) -> Any:
    """The usual rotate-half formula."""
    import torch

    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


@dataclass(frozen=True)
class TorchStep:
    """Three functions, so that one compiled layer can serve for all. It compiles in a fraction of the time.

    The cuts cost no fusion: a layer hands on its last branch unadded, to be added in the next norm's kernel.
    """

    enter: Callable[..., Any]
    layer: Callable[..., Any]
    leave: Callable[..., Any]
    layers: list[list[Any]]  # The weights and the cache of each.

    def __call__(self, state: Any) -> Any:
        x, branch, *shared = self.enter(state)
        for tensors in self.layers:
            x, branch = self.layer(x, branch, state, *shared, *tensors)
        return self.leave(x, branch)

    def in_regions(self, compile: Callable[[Any], Any]) -> TorchStep:
        return replace(self, enter=compile(self.enter), layer=compile(self.layer), leave=compile(self.leave))


def torch_step(folder: Path, upload: Upload, is_prompt: bool = False) -> TorchStep:
    import torch
    from torch.nn import functional as F

    a, (rows, context, quantize) = _architecture(folder), _workload(folder)
    width, heads, key_heads, size, epsilon = a.width, a.heads, a.key_heads, a.head_size, a.epsilon

    def matrix(name: str, *shape: int) -> Any:
        values = _weight(upload, EMBEDDING if a.tied and name == HEAD else name, shape)
        scheme = scheme_for(name, quantize)
        return cb.quantize_weight(values, scheme).dequantize(values.dtype) if scheme else values

    embedding = _weight(upload, EMBEDDING, (a.vocabulary, width))
    head = embedding if a.tied and not quantize else matrix(HEAD, a.vocabulary, width)
    last_norm = _weight(upload, "model.norm.weight", (width,))
    angles = np.outer(np.arange(context), a.frequencies)
    cosines, sines = upload(np.cos(angles)), upload(np.sin(angles))
    slots, chosen = upload(np.arange(context)), upload(np.zeros(rows, np.int64))

    def enter(state: Any) -> Any:
        if is_prompt:
            x = F.embedding(state[None], embedding)
            return x, torch.zeros_like(x), cosines, sines, None
        x, positions = F.embedding(state[:rows, None], embedding), state[rows:].view(rows, 1, 1)
        mask = torch.where(slots <= positions[..., None], 0.0, -torch.inf).to(x.dtype)
        return x, torch.zeros_like(x), cosines[positions], sines[positions], mask

    def attend(state: Any, mask: Any, q: Any, k: Any, v: Any, keys: Any, values: Any) -> Any:
        if is_prompt:
            keys.copy_(k)
            values.copy_(v)
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        places = slots[:rows], slice(None), state[rows:]
        keys[places], values[places] = k[:, :, 0], v[:, :, 0]
        return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)

    def layer(x: Any, branch: Any, state: Any, cos: Any, sin: Any, mask: Any, *tensors: Any) -> Any:
        first_norm, qkv, output, second_norm, gate_up, down, *cache = tensors
        x = x + branch
        y = F.linear(F.rms_norm(x, (width,), first_norm, epsilon), qkv)
        q, k, v = y.unflatten(-1, (-1, size)).transpose(1, 2).split([heads, key_heads, key_heads], 1)
        y = attend(state, mask, torch_rope(q, cos, sin), torch_rope(k, cos, sin), v, *cache)
        x = x + F.linear(y.transpose(1, 2).flatten(2), output)
        gate, up = F.linear(F.rms_norm(x, (width,), second_norm, epsilon), gate_up).chunk(2, -1)
        return x, F.linear(F.silu(gate) * up, down)

    def leave(x: Any, branch: Any, chosen: Any = chosen) -> Any:
        logits = F.linear(F.rms_norm(x[:, -1] + branch[:, -1], (width,), last_norm, epsilon), head)
        chosen.copy_(logits.argmax(-1))
        return logits

    def tensors_of(index: int, cache: Any) -> list[Any]:
        def norm(name: str) -> Any:
            return _weight(upload, f"model.layers.{index}.{name}.weight", (width,))

        def weight(name: str, *shape: int) -> Any:
            return matrix(f"model.layers.{index}.{name}_proj.weight", *shape)

        counts = {"q": heads, "k": key_heads, "v": key_heads}
        return [
            norm("input_layernorm"),
            torch.cat([weight(f"self_attn.{name}", n * size, width) for name, n in counts.items()]),
            weight("self_attn.o", width, heads * size),
            norm("post_attention_layernorm"),
            torch.cat([weight(f"mlp.{name}", a.mlp_width, width) for name in ("gate", "up")]),
            weight("mlp.down", width, a.mlp_width),
            *(half.clone() for half in cache.chunk(2, 1)),  # Inductor writes in place only if none alias.
        ]

    return TorchStep(enter, layer, leave, [tensors_of(*each) for each in enumerate(_entries(folder, upload))])
