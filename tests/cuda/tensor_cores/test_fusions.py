"""What the compiler puts into a product, and what it must leave out."""

from unittest import mock

import numpy as np
import pytest

import cobia as cb
from cobia.core.backend import backend_for
from cobia.cuda.tuning import tuner
from cobia.ops.compound import ExtendedEpilogue
from cobia.ops.products import Matmul
from cobia.ops.program import Builder, call
from tests.cuda.tensor_cores.cases import (
    BACK_TO_BACK,
    EPILOGUES,
    Case,
    conv,
    dense,
    gated,
    linear,
    mlp,
    weights,
)
from tests.cuda.tensor_cores.reference import as_torch, check
from tests.cuda.tools import CUDA, problem_of, rows

OURS = ("wgmma", "mma", "back_to_back")
COMPOUND = {
    **{
        name: EPILOGUES[name]
        for name in ("before and after", "several results", "gate", "gate, and its input")
    },
    **{name: EPILOGUES[name] for name in ("derivative and bias gradient", "statistics", "sums alone")},
    "gate over channels": conv((3, 40, 9, 7), (3, 3), after=lambda f, y: f.glu(y, 1), columns=32, padding=1),
    "halves the other way round": linear(lambda f, y: f.gelu(y[:, 72:]) * y[:, :72], columns=144),
    "reshaped": linear(lambda f, y, z: (y, y.reshape(141, 88) * z), dense(141, 88), rows=(3, 47)),
    "two products": BACK_TO_BACK["tails"],
}


def steps_of(case, dtype=cb.bfloat16, **options):
    with cb.options(tune=False, **options):
        return case.compiled().explain(*case.tensors(dtype)).steps


@pytest.mark.parametrize("name", COMPOUND)
def test_it_is_one_step_and_its_parts_give_the_same(name):
    (step,) = steps_of(COMPOUND[name], exclude=OURS)
    assert step.kernel.startswith("apart")
    with cb.options(tune=False, exclude=OURS):
        check(COMPOUND[name])


def test_the_race_compares_the_kernel_with_the_parts(races, restart):
    check(EPILOGUES["derivative and bias gradient"])
    assert any(len(problem.outputs) == 2 for problem in races)


def test_a_training_step_of_an_mlp_has_no_elementwise_kernel():
    def step(f, x, w1, b1, w2, dy):
        y, pullback = cb.vjp(lambda w1, b1, w2: cb.linear(cb.gelu(cb.linear(x, w1, b1)), w2), w1, b1, w2)
        return y, *pullback(dy)

    case = Case(step, [dense(144, 72), weights(104, 72), dense(104), weights(72, 104), dense(144, 72)])
    steps = steps_of(case)
    assert len(steps) == 5 and all(step.op.startswith("Matmul") for step in steps)
    tensors = case.tensors(cb.bfloat16)
    with cb.options(tune=False):
        for ours, exact in zip(
            case.compiled()(*tensors), step(cb, *(x.float().to("cpu") for x in tensors)), strict=True
        ):
            assert np.linalg.norm(as_torch(ours).numpy() - exact.numpy()) < 1e-2 * np.linalg.norm(
                exact.numpy()
            )


def reads_it_between(f, y, z):
    return y * y.amax(-1, True)  # The maximum needs the product, and the scaling needs the maximum.


def writes_an_input_between(f, y, z):
    z += 1
    return y, y * z


def writes_the_result(f, y, z):
    before = f.gelu(y)
    y[3] = 1
    return before, y, y.sum(0)


@pytest.mark.parametrize(
    "function",
    [
        reads_it_between,
        writes_an_input_between,
        writes_the_result,
        lambda f, y, z: (y, y.sum(1)),
        lambda f, y, z: (y, y[1:].sum(0)),
        lambda f, y, z: (y, y.reshape(139 * 2, 48).sum(0)),
        lambda f, y, z: y[:, ::2] * y[:, 1::2],
        lambda f, y, z: y[:, :40] * y[:, 48:88],
        lambda f, y, z: gated(f, y.reshape(139, 2, 48)),
        lambda f, y, z: gated(f, y.reshape(139 * 2, 48)),
        lambda f, y, z: (y, y[:1] * z),
        lambda f, y, z: (y, y.T.contiguous()),
    ],
)
def test_what_only_looks_like_an_epilogue(function):
    with cb.options(tune=False, exclude=OURS):
        check(linear(function, dense(139, 96), columns=96))


def test_a_hidden_array_that_is_needed_is_not_joined():
    def function(f, x, w1, w2):
        hidden = f.gelu(f.linear(x, w1))
        return f.linear(hidden, w2), hidden

    assert (
        len(steps_of(Case(function, [dense(301, 40), weights(136, 40), weights(40, 136)]), exclude=OURS)) == 2
    )


@pytest.mark.parametrize("dtype, options", [(cb.float32, {}), (cb.bfloat16, {"workspace_limit": 0})])
def test_nothing_is_joined_without_tensor_cores_or_workspace(dtype, options):
    assert len(steps_of(mlp((301,), 40, 136, 72), dtype, exclude=OURS, **options)) == 2


@pytest.mark.parametrize(
    "shapes, exclude", [([(540_000, 3), (3, 1024)], ("mma",)), ([(70_000, 64), (64, 70_000)], ())], ids=str
)
def test_an_array_that_fusion_removed_may_be_workspace_however_large(shapes, exclude):
    builder = Builder()
    relu = builder.finish([call("relu", builder.input(0, cb.bfloat16).widened()).to(cb.bfloat16)])
    op = ExtendedEpilogue(Matmul(), 2, 1, relu, sums=(cb.bfloat16,))
    problem = problem_of(op, *(rows(*shape) for shape in shapes), exclude=exclude)
    with (
        mock.patch.object(tuner, "try_out"),
        mock.patch.object(backend_for(CUDA).context, "total_memory", 1 << 40),
    ):
        assert backend_for(CUDA).plan(problem).workspace > 1 << 30


def test_a_batch_of_weights_keeps_its_gate_and_leaves_the_sum():
    case = Case(lambda f, a, b: gated(f, a @ b).sum((0, 1)), [dense(3, 67, 96), weights(3, 96, 128)])
    product, _ = steps_of(case)
    assert "mma" in product.kernel and "apart" not in product.kernel
