"""Parameters go by the names in the kernel's source, and any mismatch is an error."""

import re
import struct

import pytest

import cobia as cb
from cobia.core.plan import NULL, Pointer
from cobia.cuda.plan import declarations
from cobia.cuda.plan.commands import KernelError
from cobia.cuda.plan.parameter_layout import Layout
from cobia.cuda.plan.params import Arguments, views
from tests.cuda.tools import rows

SOURCE = """
struct Inner {
  bool flag;
  double weight;
  INLINE double twice() const { return 2 * weight; }
};
struct Params {
  Index count, strides[RANK + 1];
  Inner inner;
  Wide<T> scale;
};
KERNEL(THREADS) sample(const T* __restrict__ x, T* out, const Params p) {}
"""
(X,) = views([rows(8)])
P = {"count": 8, "strides": [1, 2], "inner": {"flag": True, "weight": 0.5}, "scale": 3}


@pytest.fixture(autouse=True)
def source(monkeypatch):
    monkeypatch.setattr(declarations, "_text", lambda kernel: SOURCE)


def arguments(**changes):
    return Arguments(Layout("sample", {"RANK": 1, "T": cb.float16}), {"x": X, "out": None, "p": P, **changes})


@pytest.mark.parametrize(("wide", "layout"), [(False, "=3i4x?7xdf4x"), (True, "=3q?7xdf4x")])
def test_fields_are_laid_out_as_in_c_whatever_order_they_are_given_in(wide, layout):
    found = arguments(p=dict(reversed(P.items())))
    assert found.operands == [Pointer(0), Pointer(NULL)]
    assert found.pack(wide=wide).scalars == struct.pack(layout, 8, 1, 2, True, 0.5, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": X}, "sample has the fields x, out, p, but was given x, out, p, y"),
        ({"p": {"count": 8}}, "sample.p has the fields count, strides, inner, scale, but was given count"),
        ({"p": [*P.values()]}, "sample.p has the fields"),
        ({"p": {**P, "strides": [1]}}, "sample.p.strides has 2 elements"),
        ({"p": {**P, "count": 0.5}}, "sample.p.count is Index, but was given 0.5"),
        ({"p": {**P, "count": 2**31}}, "does not fit its type"),
        ({"p": {**P, "inner": {"flag": X, "weight": 1}}}, "sample.p.inner.flag is bool"),
        ({"out": 4096}, "sample.out is a pointer"),
    ],
)
def test_a_mismatch_names_the_field(changes, message):
    with pytest.raises(KernelError, match=re.escape(message)):
        arguments(**changes).pack(wide=False)
