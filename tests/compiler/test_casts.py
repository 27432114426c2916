"""Casts between 16 bits and float32 join the loads and stores of the ops beside them."""

import pytest

import cobia as cb
from tests.compiler.tools import assert_close, random, steps_of
from tests.ops.candidates import on_every_candidate


def norm_gradients(x, narrow):
    def norm(x, w):
        return cb.layer_norm(x, x.shape[-1], w, w)

    return cb.vjp(norm, x, x[0])[1](narrow.float())


def after_a_write(x, narrow):
    source = narrow * 2
    wide = source.float()
    source[0] = 0
    return cb.logsumexp(wide, 1), source


# Of a float32 array and a 16-bit one. Each has the steps that it should leave, or their number.
CASES = {
    "norm": (lambda x, _: cb.layer_norm(x, x.shape[-1], x[0]).reshape(-1).half(), 1),
    "residual": (lambda x, _: cb.rms_norm(x + x[::-1], x.shape[-1]).bfloat16(), 1),
    "norm's gradient": (norm_gradients, 1),
    "product": (lambda _, narrow: (narrow @ narrow.T).T.float(), ["Matmul"]),
    "sum": (lambda _, narrow: cb.sum(narrow, 0).float(), ["Sum"]),
    "reductions": (
        lambda _, narrow: (cb.logsumexp(wide := narrow.float(), 1), cb.var(wide.T, 1), cb.amax(wide[1:])),
        3,
    ),
    "gather": (lambda _, narrow: narrow.float()[[2, 0]], ["Gather[copy]"]),
    "read twice": (lambda x, _: ((y := cb.rms_norm(x, x.shape[-1])).half(), y), 1),
    "a part": (lambda x, _: cb.rms_norm(x, x.shape[-1])[1:].half(), ["RmsNorm", "Elementwise[copy]"]),
    "after a write": (after_a_write, None),
}


@pytest.mark.parametrize("width", [24, 7])
@pytest.mark.parametrize("name", CASES)
def test_results_and_steps(device, name, width):
    function, steps = CASES[name]
    operands = random(device, 5, width), random(device, 5, width, dtype=cb.bfloat16)
    expected = function(*operands)

    def check():
        found = cb.compile(function)(*operands)
        for a, b in zip(
            *(each if isinstance(each, tuple) else [each] for each in (found, expected)), strict=True
        ):
            assert a.spec == b.spec
            assert_close(
                a.float(), b.float(), 8e-3 if name in ("product", "sum", "norm", "residual") else 1e-5
            )

    on_every_candidate(device, check)
    found = steps_of(cb.compile(function), *operands)
    assert steps in (None, found, len(found))
