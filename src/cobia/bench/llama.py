"""One decoding step of a Llama: cobia's network, and a compact PyTorch model with a static cache.

Each side tiles the same random values into weights on its own device, so only config.json is ever on disk.
A step takes a token and its position in one tensor, picks the next token, and returns the logits.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import cobia as cb
from cobia.bench import data
from cobia.bench.data import Input, Shape, Upload
from cobia.models.io.config import Config
from cobia.models.llama.config import Architecture, read_architecture
from cobia.models.llama.transformer import EMBEDDING, Transformer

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


def write_config(folder: Path, small: bool, config: dict[str, object] = LLAMA_1B) -> None:
    (folder / "config.json").write_text(json.dumps(config | _SMALL if small else config))


def elements_read(folder: Path) -> int:
    """The matrices, the head among them, and the cache."""
    a = _architecture(folder)
    attention = 2 * a.head_size * (a.width * (a.heads + a.key_heads) + a.key_heads * CACHE)
    return a.layers * (attention + 3 * a.width * a.mlp_width) + a.vocabulary * a.width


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


def _cache(a: Architecture, upload: Upload) -> Any:
    return data.make(Input((a.layers, 1, 2 * a.key_heads, CACHE, a.head_size)), 0, upload)


def cobia_step(folder: Path, upload: Upload) -> Callable[[cb.Tensor], cb.Tensor]:
    a = _architecture(folder)
    network = Transformer(a, partial(_weight, upload))
    cache = network.new_cache(CACHE)._replace(entries=_cache(a, upload))
    chosen = upload(np.zeros((), np.int64))

    def step(state: cb.Tensor) -> cb.Tensor:
        logits = network.logits(network.extend(cache, state[None, :1], state[1:]))[0, 0]
        chosen.copy_(cb.argmax(logits, -1))
        return logits

    return step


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


def torch_step(folder: Path, upload: Upload) -> TorchStep:
    import torch
    from torch.nn import functional as F

    a = _architecture(folder)
    width, heads, key_heads, size, epsilon = a.width, a.heads, a.key_heads, a.head_size, a.epsilon
    embedding = _weight(upload, EMBEDDING, (a.vocabulary, width))
    last_norm = _weight(upload, "model.norm.weight", (width,))
    angles = np.outer(np.arange(CACHE), a.frequencies)
    cosines, sines = upload(np.cos(angles)), upload(np.sin(angles))
    slots, chosen = upload(np.arange(CACHE)), upload(np.zeros((), np.int64))

    def enter(state: Any) -> Any:
        x, position = F.embedding(state[:1], embedding), state[1:]
        mask = torch.where(slots <= position, 0.0, -torch.inf).to(x.dtype).view(1, 1, 1, CACHE)
        return x, torch.zeros_like(x), cosines[position], sines[position], mask

    def layer(x: Any, branch: Any, state: Any, cos: Any, sin: Any, mask: Any, *tensors: Any) -> Any:
        first_norm, qkv, output, second_norm, gate_up, down, keys, values = tensors
        x = x + branch
        y = F.linear(F.rms_norm(x, (width,), first_norm, epsilon), qkv)
        q, k, v = y.view(1, -1, 1, size).split([heads, key_heads, key_heads], 1)
        keys[:, :, state[1:]] = torch_rope(k, cos, sin)
        values[:, :, state[1:]] = v
        y = F.scaled_dot_product_attention(torch_rope(q, cos, sin), keys, values, mask, enable_gqa=True)
        x = x + F.linear(y.reshape(1, -1), output)
        gate, up = F.linear(F.rms_norm(x, (width,), second_norm, epsilon), gate_up).chunk(2, -1)
        return x, F.linear(F.silu(gate) * up, down)

    def leave(x: Any, branch: Any, chosen: Any = chosen) -> Any:
        logits = F.linear(F.rms_norm(x + branch, (width,), last_norm, epsilon), embedding)[0]
        chosen.copy_(logits.argmax())
        return logits

    def tensors_of(index: int, cache: Any) -> list[Any]:
        def weight(name: str, *shape: int) -> Any:
            return _weight(upload, f"model.layers.{index}.{name}.weight", shape)

        counts = {"q": heads, "k": key_heads, "v": key_heads}
        return [
            weight("input_layernorm", width),
            torch.cat([weight(f"self_attn.{name}_proj", n * size, width) for name, n in counts.items()]),
            weight("self_attn.o_proj", width, heads * size),
            weight("post_attention_layernorm", width),
            torch.cat([weight(f"mlp.{name}_proj", a.mlp_width, width) for name in ("gate", "up")]),
            weight("mlp.down_proj", width, a.mlp_width),
            *(half.clone() for half in cache.chunk(2, 1)),  # Inductor writes in place only if none alias.
        ]

    return TorchStep(enter, layer, leave, [tensors_of(*each) for each in enumerate(_cache(a, upload))])
