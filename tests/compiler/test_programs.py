"""Random programs give the same results and leave the same state, eager, compiled and in PyTorch."""

import os
from unittest import mock

import pytest

import cobia as cb
from cobia.autodiff.cotangents import Cotangent
from tests.compiler.op_steps import OP_STEPS
from tests.compiler.programs import OF_ONE_OP, STEPS, Program, check
from tests.compiler.pytorch_programs import FusibleProgram, PortableProgram
from tests.conftest import REAL_GPU

BATCH = 10
ROUNDS = int(os.environ.get("COBIA_TEST_ROUNDS", "1"))  # So many times the seeds, for a longer hunt.
OUTSIDE_TRACES = {"get_rng_state", "set_rng_state", "nonzero"}  # They raise in one.
# A GPU compiles several kernels for each program, so it features one op of a family.
ON_A_REAL_GPU = [
    *("conv3d", "conv_transpose1d", "avg_pool2d", "scaled_dot_product_attention", "multi_head_attention"),
    *("lstm", "gru", "group_norm", "local_response_norm", "layer_norm", "cross_entropy", "ctc_loss"),
    *("grid_sample", "embedding", "scatter", "dropout", "multinomial", "interpolate", "scatter_reduce"),
]
ON_A_GPU = ["cb.batch_norm", "cb.topk"] + [f"gradient of cb.{name}" for name in ON_A_REAL_GPU if REAL_GPU]


@pytest.mark.parametrize("first", range(0, 150 * ROUNDS, BATCH))
def test_on_the_cpu(first):
    for seed in range(first, first + BATCH):
        check(seed, "cpu")


@pytest.mark.parametrize("seed", range(1000, 1000 + (56 if REAL_GPU else 3) * ROUNDS))
def test_on_a_gpu(seed):
    with cb.options(tune=REAL_GPU and seed % 7 == 0):
        check(seed, "cuda")


@pytest.mark.parametrize("first", range(0, 20 * ROUNDS, BATCH))
def test_against_pytorch_on_the_cpu(first):
    for seed in range(first, first + BATCH):
        check(seed, "cpu", kind=PortableProgram)


@pytest.mark.parametrize("first", range(0, 20 * ROUNDS, BATCH))
def test_gradients_of_views_and_writes_against_pytorch(first):
    for seed in range(first, first + BATCH):
        check(seed, "cpu", "gradient of steps", PortableProgram)


@pytest.mark.parametrize("seed", range(2000, 2000 + (48 if REAL_GPU else 1) * ROUNDS))
def test_against_pytorch_on_a_gpu(seed):
    with cb.options(tune=False):
        check(seed, "cuda", "gradient of steps" if seed % 3 == 1 else None, PortableProgram)


@pytest.mark.parametrize("first", range(0, 40 * ROUNDS, BATCH))
def test_reductions_and_movement_on_the_cpu(first):
    for seed in range(first, first + BATCH):
        check(seed, "cpu", kind=FusibleProgram)


@pytest.mark.parametrize("seed", range(3000, 3000 + (48 if REAL_GPU else 4) * ROUNDS))
def test_reductions_and_movement_on_a_gpu(seed):
    with cb.options(tune=REAL_GPU and seed % 4 == 0):
        check(seed, "cuda", kind=FusibleProgram)


@pytest.mark.parametrize("feature", OF_ONE_OP)
def test_each_op_on_the_cpu(feature):
    name = feature.rpartition(".")[2]
    for seed in range(len(name), len(name) + ROUNDS):  # The seed sets the dtype, and whether to freeze.
        program = Program(seed, "cpu", cb.float32, feature)
        with mock.patch.object(cb, name, wraps=getattr(cb, name)) as op:
            program(*program.arrays(0))
        op.assert_called()
        check(seed, "cpu", feature, Program if feature in PortableProgram.left_out else PortableProgram)


@pytest.mark.parametrize("feature", ON_A_GPU if ROUNDS == 1 else OF_ONE_OP)
def test_each_family_on_a_gpu(feature):
    with cb.options(tune=False):
        check(len(feature), "cuda", feature)


def test_every_public_op_has_a_step():
    functions = {name for name in cb.__all__ if hasattr(vars(cb).get(name), "__wrapped__")}
    assert set(OP_STEPS) == functions - OUTSIDE_TRACES


def test_pytorch_shows_a_fault_that_eager_and_compiled_share():
    """Here, that what was overwritten still gets a gradient."""
    with (
        mock.patch.object(Cotangent, "take", Cotangent.get),
        pytest.raises(AssertionError, match="against Py"),
    ):
        test_gradients_of_views_and_writes_against_pytorch(0)


def test_every_other_step_is_drawn():
    drawn = {name for seed in range(150) for name, _ in Program(seed, "cpu", cb.float32).steps}
    assert drawn >= STEPS.keys() - OF_ONE_OP
