"""The annotations of arrays: how `public` reads them, and what mypy makes of them in a user's program."""

from __future__ import annotations

import gc
import importlib
import inspect
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Optional

import numpy as np
import pytest

import cobia as cb
from cobia.core.arrays import Array, Operand, RawArray, T, public
from cobia.core.signature import array_parameters
from tests.conftest import ROOT

Alias = Array[T]
ArrayLikeName = int


def test_parameters_are_known_by_their_types_and_not_by_their_spelling():
    @public
    def kinds(a: Alias, b: ArrayLikeName, c: RawArray[T], *, d: Optional[Operand[T]]) -> Any:  # noqa: UP045
        return [type(each) for each in (a, b, c, d)]

    x = np.ones(2)
    assert kinds(x, x, x, d=x) == [cb.Tensor, np.ndarray, np.ndarray, cb.Tensor]
    assert kinds(x, 1, x, d=np.float32(1))[3] is float
    assert kinds(a=x, b=1, c=x, d=None) == [cb.Tensor, int, np.ndarray, type(None)]


def in_mapping(x: Mapping[str, Array[T]]) -> T: ...
def in_union(x: Array[T] | str) -> T: ...
def in_callable(x: Callable[[Array[T]], None]) -> T: ...
def operands(x: Sequence[Operand[T]]) -> T: ...
def variadic(*x: Array[T]) -> T: ...
def bare(x: T) -> T: ...
def missing(x) -> None: ...


@pytest.mark.parametrize("function", [in_mapping, in_union, in_callable, operands, variadic, bare, missing])
def test_an_annotation_that_would_leave_an_array_unconverted_is_an_error_at_every_call(function):
    wrapped = public(function)
    for _ in range(2):
        with pytest.raises(TypeError, match=rf"{function.__name__}: (cannot convert|.* no annotation)"):
            wrapped(np.ones(2))


def test_the_annotations_of_every_public_function_resolve():
    """They are read at the first call, so importing does not show a mistake."""
    for module in ("cobia.streaming", "cobia.compat.cupy_cudnn"):
        importlib.import_module(module)

    def wrapped(wrapper):
        return inspect.getclosurevars(wrapper).nonlocals["function"]

    gc.unfreeze()  # Frozen objects are no referrers.
    wrappers = [each for each in gc.get_referrers(wrapped(cb.relu).__code__) if type(each) is type(public)]
    gc.freeze()
    ours = [function for function in map(wrapped, wrappers) if function.__module__.startswith("cobia.")]
    assert {cb.conv2d.__wrapped__, cb.streaming.RingCache.attend.__wrapped__} <= set(ours)
    without = {function.__name__ for function in ours if not array_parameters(function)}
    assert without == {"asarray", "get_rng_state", "gru", "lstm", "multi_head_attention", "rnn"}


PROGRAM = """
from collections.abc import Callable
from typing import Any, assert_type

import numpy as np
import numpy.typing as npt

import cobia as cb
from cobia import Tensor, cudnn
from cobia.core.arrays import Array, T, public


class OnGpu:
    __cuda_array_interface__: dict[str, Any]


def use(x: Tensor, bias: Tensor | None, a: npt.NDArray[np.float32], handle: cudnn.Handle) -> None:
    assert_type(cb.relu(cb.sigmoid(x)), Tensor)
    assert_type(cb.conv2d(x, x, bias, padding="same"), Tensor)
    assert_type(cb.add(1, cb.mul(x, np.float32(2))), Tensor)
    assert_type(cb.cat([x, cb.zeros(2), cb.ones_like(x)]), Tensor)
    assert_type(cb.max_pool2d(cb.layer_norm(x, 4), 2), Tensor)
    assert_type(cb.topk(x, 1).indices, Tensor)
    assert_type(cb.gru(x, {"weight_ih_l0": a}), tuple[Tensor, Tensor])
    assert_type(cb.streaming.Conv1d(a)(x), Tensor)
    assert_type(cudnn.softmax_forward(handle, x), Tensor)
    activation: Callable[[Tensor], Tensor] = cb.relu
    assert_type(x.sum(1).softmax(-1).exp_().add(a, alpha=2).float().view(-1), Tensor)
    assert_type(x.max(1).indices // x.sort().values.max(), Tensor)
    assert_type(x.chunk(2), tuple[Tensor, ...])
    assert_type((x.size(), x.size(0)), tuple[tuple[int, ...], int])
    assert_type(cb.einsum("i,i", x, x), Tensor)

    assert_type(cb.relu(cb.relu(a)), Any)
    assert_type(cb.relu(OnGpu()), Any)
    assert_type(cb.linear(a, x), Any)
    assert_type(cb.add(1, a), Any)
    assert_type(cb.stack((x, a)), Any)
    assert_type(cb.zeros(2, out=a), Any)
    assert_type(cb.max_pool2d(x, 2, return_indices=True), Any)
    result: npt.NDArray[np.float32] = cb.softmax(a, -1)

    cb.relu("text")  # arg-type
    cb.relu([1.0])  # arg-type
    cb.exp(1.0)  # arg-type
    cb.add(x, None)  # arg-type
    cb.cat(["text"])  # list-item
    cb.conv2d(x, x, strides=2)  # call-arg
    x.sum(dims=1)  # call-arg
    x.softmax("last")  # arg-type
    x.exp(dim=1)  # call-arg
    cb.relu(x).no_such_method()  # attr-defined


@public
def body(input: Array[T]) -> T:
    input.no_such_method()  # union-attr
    return input.shape  # return-value
"""


def test_mypy_types_a_users_program(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(PROGRAM)
    # The project's settings leave out PyTorch and JAX, which would take a minute to read.
    command = ["-m", "mypy", "--config-file", ROOT / "pyproject.toml", "--follow-imports=silent", "user.py"]
    environment = os.environ | {"MYPYPATH": str(ROOT / "src")}
    done = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    found = set(re.findall(r"^user\.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout, re.MULTILINE))
    lines = enumerate(PROGRAM.split("\n"), 1)
    expected = {(str(number), line.split("  # ")[1]) for number, line in lines if "  # " in line}
    assert found == expected, done.stdout + done.stderr
