"""`Tensor`'s methods and operators do what PyTorch's do."""

import operator

import numpy as np
import pytest
import torch

import cobia as cb
from tests.ops import oracle
from tests.ops.records import Array
from tests.ops.table import RECORDS
from tests.ops.trial import Trial

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4) - 7.5
OTHER_ARGUMENTS = ("where", "unfold")  # Than their functions'.
METHODS = [r for r in RECORDS if hasattr(torch.Tensor, r.name) and r.name not in OTHER_ARGUMENTS]


def test_each_op_is_a_method_where_pytorch_has_one():
    ops = [name for name in cb.__all__ if hasattr(vars(cb).get(name), "__wrapped__")]
    wanted = [name for op in ops for name in (op, f"{op}_") if hasattr(torch.Tensor, name)]
    assert [name for name in wanted if not hasattr(cb.Tensor, name)] == []


@pytest.mark.parametrize("record", METHODS, ids=lambda record: record.name)
def test_a_method_and_its_form_in_place_give_the_functions_result(record):
    trial = Trial(record, record.samples[0], record.dtypes[0], "cpu")
    assert isinstance(trial.sample.args[0], Array)
    operands = trial.operands()
    tensors, expected = [placed.tensor for placed in operands], trial.expect(operands)
    results = trial.sample.call(getattr(cb.Tensor, record.name), tensors)
    for result, wanted in zip(oracle.as_tuple(results), expected, strict=True):
        wanted.check(result)
    if in_place := getattr(cb.Tensor, f"{record.name}_", None):
        tensors[0] = tensors[0].expand_as(results).clone()
        assert trial.sample.call(in_place, tensors) is tensors[0]
        expected[0].check(tensors[0].to(results.dtype))


CALLS = {
    "view": lambda x: x.view(-1, 6),
    "view of a tuple": lambda x: x[:, 1:].view((2, 8)),
    "view_as": lambda x: x.view_as(x.reshape(4, 6)),
    "flatten": lambda x: x.flatten(),
    "flatten that copies": lambda x: x.transpose(1, 2).flatten(1),
    "flatten of some": lambda x: x.flatten(0, -2),
    "flatten of a scalar": lambda x: x[0, 0, 0].flatten(),
    "unflatten": lambda x: x.unflatten(-1, (-1, 2)),
    "unflatten of an empty one": lambda x: x[:0].unflatten(2, (2, -1)),
    "narrow": lambda x: x.narrow(1, 1, 2),
    "narrow from the end": lambda x: x.narrow(-1, -3, 3),
    "unbind": lambda x: x.unbind(-1)[2],
    "expand_as": lambda x: x[:1, :, :1].expand_as(x),
    "mT": lambda x: x.mT,
    "t": lambda x: x[0].t(),
    "movedim": lambda x: x.movedim((0, -1), (1, 0)),
    "detach": lambda x: x[1].detach(),
    "repeat": lambda x: x.repeat(2, 1, 3, 1),
    "split": lambda x: x.split(split_size=3, dim=-1)[1],
    "tile": lambda x: x.tile(2, 3),
    "flip": lambda x: x.flip(0, 2) + x.flip(dims=[1]) + x.flip([0]),
    "where": lambda x: x.where(x > 0, 2.0),
    "unfold": lambda x: x.unfold(1, 2, 1).clone(),
    "unfold of the last": lambda x: x.unfold(-1, 1, 3).clone(),
    "unfold of a scalar": lambda x: x[0, 0, 0].unfold(0, 1, 1).clone(),
    "type_as": lambda x: x.type_as(x.long()),
    "a chain": lambda x: x.float().pow(2).mean(-1, keepdim=True).add(1).rsqrt().mul(x).argmax(dim=1),
    "zero_": lambda x: x[0].zero_(),
    "add_ and mul_": lambda x: x[:, 1].add_(x[:, 0], alpha=2).mul_(0.5),
    **{
        name: operator.methodcaller(name)
        for name in ("float", "double", "half", "bfloat16", "char", "short", "int", "long", "byte", "bool")
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_values_dtypes_and_views_are_pytorchs(name, device):
    ours, theirs = cb.asarray(VALUES.copy(), device=device), torch.tensor(VALUES)
    compiled = cb.compile(CALLS[name])(ours.clone())
    got, wanted = CALLS[name](ours), CALLS[name](theirs)
    assert got.dtype is compiled.dtype is oracle.from_torch_dtype(wanted.dtype)
    assert got.tolist() == compiled.tolist() == wanted.tolist()
    assert ours.tolist() == theirs.tolist()
    assert (got.buffer.root is ours.buffer.root) == (wanted.untyped_storage() is theirs.untyped_storage())


def test_sizes_and_devices(device):
    x = cb.asarray(VALUES, device=device)
    assert (x.size(), x.size(-1), x.dim()) == ((2, 3, 4), 4, 3)
    assert x.is_contiguous() and not x.mT.is_contiguous()
    assert (x.cpu().device, x.cuda().device, x.cuda(0).device) == ("cpu", "cuda", "cuda")
    assert x.cuda().cpu().tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x.mT.view(-1), ValueError, "use reshape"),
        (lambda x: x.view(5, -1), ValueError, "cannot turn shape"),
        (lambda x: x.view(cb.int32), TypeError, "view: the shape must be an integer, got int32"),
        (lambda x: x.flatten(2, 1), ValueError, "comes after"),
        (lambda x: x.unflatten(1, (2, 2)), ValueError, r"\(3,\) into \(2, 2\)"),
        (lambda x: x.narrow(1, 2, 2), IndexError, "not within a size of 3"),
        (lambda x: x.narrow(1, 0, -1), IndexError, "not within"),
        (lambda x: x.size(3), IndexError, "out of range"),
        (lambda x: x[0, 0, 0].size(0), IndexError, "no dimensions"),
        (lambda x: x[0, 0].mT, ValueError, "holds no matrices"),
        (lambda x: x.t(), ValueError, "is no matrix"),
        (lambda x: x.movedim((0, 1), 2), ValueError, "as many dimensions"),
        (lambda x: x.repeat(2, 2), ValueError, "each of the 3 dimensions"),
        (lambda x: x.unfold(0, 3, 1), ValueError, "from a length of 2"),
        (lambda x: x.long().add_(0.5), TypeError, "out is int64"),
        (lambda x: x[0].add_(x), ValueError, "out has shape"),
    ],
)
def test_bad_calls(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call(cb.asarray(VALUES))
    assert isinstance(caught.value, cb.Error)


@pytest.mark.parametrize("name", ["floordiv", "mod", "xor", "lshift", "rshift"])
def test_operators_reflected_and_in_place(name):
    a, b = np.array([-7, 0, 5, 9]), np.array([2, 3, 1, 4])
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")
    x, y = cb.asarray(a.copy()), cb.asarray(b)
    assert plain(x, y).tolist() == plain(a, y).tolist() == plain(x, b).tolist() == plain(a, b).tolist()
    assert plain(-7, y).tolist() == plain(-7, b).tolist()
    assert in_place(x, 3) is x
    assert x.tolist() == plain(a, 3).tolist()


@pytest.mark.parametrize(
    "name",
    [
        "mean",
        "std",
        "var",
        "size",
        "nonzero",
        "round",
        "argmax",
        "argsort",
        "cumsum",
        "sum",
        "max",
        "any",
        "median",
    ],
)
def test_numpys_functions_take_a_tensor_for_an_array(name):
    """They would call a method of their name, with NumPy's keywords."""
    function = getattr(np, name)
    got, wanted = function(cb.asarray(VALUES)), function(VALUES)
    assert type(got) is type(wanted)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(function(a=cb.asarray(VALUES)), wanted)


def test_numpys_other_functions():
    x = cb.asarray(VALUES)
    assert np.block([[x, x], [x, x]]).shape == (2, 6, 8)
    with pytest.raises(TypeError, match="no implementation"):
        np.ones(3, like=x)
    assert np.shape(cb.asarray(VALUES, device="cuda")) == VALUES.shape


# Each is a function of two arrays of one shape.
DETACHED = {
    "a factor": lambda x, y: x * x.detach() * y,
    "straight through": lambda x, y: x + (x.round() - x).detach(),
    "a view of it": lambda x, y: (x * y).detach().mT[:, 1:].mT * x[..., 1:],
    "its number": lambda x, y: x * y.detach().sum().item(),
    "changed in place": lambda x, y: (z := x + y) + z.detach().mul_(2),
    "given a gradient anew": lambda x, y: (x * 2).detach().add_(y) * x,
    "all of the result": lambda x, y: (x * y).detach() + 0 * x,
}


@pytest.mark.parametrize("name", DETACHED)
def test_detach_stops_a_gradient(name, device):
    leaves = [torch.tensor(values, requires_grad=True) for values in (VALUES, VALUES[::-1].copy())]
    wanted = torch.autograd.grad(DETACHED[name](*leaves).sum(), leaves, materialize_grads=True)
    gradients = cb.value_and_grad(lambda x, y: DETACHED[name](x, y).sum(), argnums=(0, 1))
    for function in (gradients, cb.compile(gradients))[: 1 if name == "its number" else 2]:
        _, got = function(*(cb.asarray(leaf.detach(), device=device) for leaf in leaves))
        assert [each.tolist() for each in got] == [each.tolist() for each in wanted]


def test_detach_stops_outer_gradients_and_pytorchs_too():
    def slope(x):
        return cb.value_and_grad(lambda z: (z * z * x).sum())(x.detach())[1].sum()

    assert cb.value_and_grad(slope)(cb.asarray([3.0]))[1].tolist() == [6]
    leaf = torch.tensor([3.0], requires_grad=True)
    cb.compile(lambda x: x * x.detach())(leaf).sum().backward()
    assert leaf.grad.tolist() == [3]
