"""The typed API's arithmetic on whole tensors."""

import numpy as np
import pytest

import cobia as cb
from cobia import cudnn
from tests.cudnn.samples import IMAGE, dtypes, gpu, sample

OPS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


@pytest.mark.parametrize("mode", OPS)
def test_op_tensor(run, mode):
    a, b, c = sample(IMAGE, (8, 1, 1), IMAGE)
    result = cudnn.OpTensor(mode).apply(run.handle, gpu(a), gpu(b), alpha1=2, alpha2=-1, beta=0.5, out=gpu(c))
    run.check(result, OPS[mode](2 * a, -b) + c / 2)


def test_op_tensor_on_one_array(run):
    a = abs(*sample((5, 7)))
    run.check(cudnn.OpTensor("sqrt", compute="float64").apply(run.handle, gpu(a, cb.float64)), a**0.5)
    run.check(cudnn.OpTensor("not").apply(run.handle, gpu(a)), 1 - a)


REDUCTIONS = {
    "add": np.sum,
    "mul": np.prod,
    "avg": np.mean,
    "amax": lambda x, **how: abs(x).max(**how),
    "norm1": lambda x, **how: abs(x).sum(**how),
    "norm2": lambda x, **how: (x * x).sum(**how) ** 0.5,
}


@pytest.mark.parametrize("mode", REDUCTIONS)
def test_reduction(run, mode):
    (x,) = sample(IMAGE)
    wanted = REDUCTIONS[mode](x, axis=(0, 3), keepdims=True)
    run.check(cudnn.Reduction(mode).apply(run.handle, gpu(x), (0, -1)), wanted)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_reduction_with_indices(run, mode):
    x = np.random.default_rng(0).permutation(np.prod(IMAGE)).reshape(IMAGE)
    values, indices = cudnn.Reduction(mode, indices=True).apply(run.handle, gpu(x), (2, 3))
    rows = x.reshape(2, 8, 1, 1, -1)
    run.check(values, getattr(rows, mode)(-1))
    run.check(indices, getattr(rows, f"arg{mode}")(-1), 1e-9)


@dtypes
def test_add_scale_set_and_transform(run, dtype):
    x, bias = sample(IMAGE, (8, 1, 1))
    X, handle = gpu(x, dtype), run.handle
    run.check(cudnn.add_tensor(handle, gpu(bias, dtype), X, alpha=2), x := x + 2 * bias)
    run.check(cudnn.scale_tensor(handle, X, -0.5), x := x / -2)
    cudnn.set_tensor(handle, X[:, 2:5], 1.5)
    x[:, 2:5] = 1.5
    run.check(X, x)
    run.check(cudnn.transform_tensor(handle, X, gpu(0 * x, dtype, last=True), alpha=2), 2 * x)


@dtypes
def test_set_fills_a_dense_array(run, dtype):
    run.check(cudnn.set_tensor(run.handle, gpu(np.zeros(IMAGE), dtype), -2.5), np.full(IMAGE, -2.5))
