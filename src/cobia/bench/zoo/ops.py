"""Every distinct op of the zoo, as a case. The models are followed on tensors with no data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cobia.bench import cases, data
from cobia.bench.cases import Case
from cobia.bench.data import Input
from cobia.bench.zoo.cases import ZOO

_FAMILIES = {
    "conv": "conv1d conv2d conv3d conv_transpose1d conv_transpose3d",
    "pooling": "max_pool2d max_pool3d adaptive_avg_pool1d adaptive_avg_pool2d",
    "norms": "batch_norm group_norm instance_norm layer_norm",
    "matmul": "linear addmm matmul",
    "attention": "scaled_dot_product_attention",
    "elementwise": "relu leaky_relu hardtanh gelu silu tanh",
    "movement": "pad roll embedding interpolate",
    "rows": "softmax mean cross_entropy",
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names.split()}
# Settings that change nothing that is timed, or whose random results could not be checked.
_DROPPED = ("inplace", "_stacklevel", "size_average", "reduce", "dropout_p", "momentum")


def _is_channels_last(x: torch.Tensor) -> bool:
    return x.ndim > 3 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def _input(x: torch.Tensor, trains: bool, bound: int) -> Input:
    shape = tuple(x.shape)
    if x.dtype is torch.bool:
        return Input(shape, pattern=data.padding_masks, has_gradient=False)
    if not x.is_floating_point():
        return data.indices(shape, bound)
    is_statistic = x.ndim == 1 and not x.requires_grad
    pattern = data.variances if is_statistic else None
    return Input(shape, _is_channels_last(x), pattern=pattern, has_gradient=trains and x.requires_grad)


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, found: dict[str, Case], trains: bool) -> None:
        super().__init__()
        self._found, self._trains = found, trains

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__bool__":  # transformers asks whether a mask hides nothing.
            return False
        if name in _FAMILY_OF:
            if name == "embedding":
                self._record(name, args[:2], {}, bound=len(args[1]))
            else:
                settings = {key: value for key, value in kwargs.items() if key not in _DROPPED}
                self._record(name, args, settings, bound=args[0].shape[-1 if args[0].ndim < 2 else 1])
        result = function(*args, **kwargs)
        if name.startswith("conv") and any(map(_is_channels_last, args[:2])):  # As it would be on a GPU.
            return result.movedim(1, -1).contiguous().movedim(-1, 1)
        return result

    def _record(self, name: str, args: Any, settings: dict[str, Any], bound: int) -> None:
        def plain(value: Any) -> Any:
            return _input(value, self._trains, bound) if isinstance(value, torch.Tensor) else value

        case = cases.call(name, *map(plain, args), **{key: plain(value) for key, value in settings.items()})
        for each in cases.described(replace(case, family=_FAMILY_OF[name])):
            self._found.setdefault(each.name, each)


def record_cases(small: bool = False) -> list[Case]:
    found: dict[str, Case] = {}
    for model in ZOO:
        assert model.arguments is not None
        batch, trains = model.arguments
        with torch.device("meta"):
            module, args, kwargs = model.resolve()(2 if small else batch, trains, small)
            with _Recorder(found, trains):
                module.train(trains)(*args, **kwargs)
    return sorted(found.values(), key=lambda case: list(_FAMILIES).index(case.family))
