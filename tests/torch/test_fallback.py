"""What is left to PyTorch, how the user learns of it, and the backend's arguments."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import cobia as cb
from cobia.torch import explain
from cobia.torch.report import LeftToPyTorch
from tests.torch.tools import assert_close, assert_matches_eager, assert_same_results, perturbed, strict


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    assert x.is_contiguous(), "PyTorch's ops get the strides that they were traced with"
    return x * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda ctx, grad: twice(grad.contiguous()))


@torch.library.custom_op("tests::count", mutates_args=("counter",))
def count(counter: torch.Tensor) -> None:
    counter += 1


def lenient(model):
    return torch.compile(model, backend="cobia", fullgraph=True)


def left_by(function, *args):
    """The warnings of a call, forward and backward, which must match eager PyTorch's."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches_eager(function, *args, compile=lenient)
    return [str(each.message) for each in caught if str(each.message).startswith("cobia leaves")]


def split_of(function, *args):
    with warnings.catch_warnings(action="ignore"):
        parts = explain(function, *args).graphs[0].parts
    return [part.op if isinstance(part, LeftToPyTorch) else len(part.steps) for part in parts]


def test_a_custom_op_runs_between_segments_with_one_warning(device):
    def function(x, w):
        y = functional.conv2d(functional.conv2d(x, w).relu(), w)
        return twice(twice(y.mT.contiguous()).sin() + y).exp()

    operands = [torch.randn(2, 2, n, n, device=device).mul(0.3).requires_grad_() for n in (6, 2)]
    assert left_by(function, *operands) == [
        "cobia leaves tests.twice.default to PyTorch: cobia has no such op"
    ]
    assert split_of(function, *operands)[1::2] == ["tests.twice.default"] * 2


def test_a_custom_op_that_writes(device):
    def function(x, counter):
        y = x + counter
        count(counter)
        return y * counter

    (warning,) = left_by(function, torch.randn(3, device=device), torch.ones(3, device=device))
    assert "tests.count" in warning


def test_an_op_that_cobia_refuses_is_named_with_the_reason(device):
    def function(x):
        return functional.layer_norm(x * 10, (4,), eps=-1e-3).sin()

    x = torch.randn(3, 4, device=device)
    (warning,) = left_by(function, x)
    assert "aten.native_layer_norm" in warning and "eps must not be negative" in warning
    assert split_of(function, x) == [1, "aten.native_layer_norm.default", 1]


def test_a_write_whose_size_depends_on_data(device):
    def function(x, mask, columns):
        (y := x.clone())[mask, columns] = 5.0
        return y

    operands = torch.zeros(2, 2), torch.tensor([True, False]), torch.tensor([1])
    (warning,) = left_by(function, *(each.to(device) for each in operands))
    assert warning.endswith("how many elements it writes depends on data")


def test_dtypes_that_cobia_lacks(device):
    def function(x):
        return (torch.fft.rfft(x.tanh()).mT * 2).abs().log1p()

    found = left_by(function, torch.randn(2, 8, device=device, requires_grad=True))
    assert "cobia leaves aten.mul.Tensor to PyTorch: cobia has no dtype torch.complex64" in found


def test_branches_run_cobia_s_own_ops_too(device):
    def function(x):
        attend = functional.scaled_dot_product_attention
        return torch.cond(x.sum() > 0, lambda x: attend(x, x, x).contiguous(), lambda x: x.cos(), (x,))

    (warning,) = left_by(function, torch.rand(1, 2, 4, 8, device=device, requires_grad=True))
    assert "cond" in warning


def test_strides_after_a_fallback_under_symbolic_sizes(device):
    def function(x):
        return functional.interpolate(x, scale_factor=2).exp().lgamma().sin()

    compiled = torch.compile(function, backend="cobia", dynamic=True)
    with pytest.warns(UserWarning, match="lgamma"):
        for size in (5, 6):
            x = torch.randn(2, 4, size, 7, device=device).contiguous(memory_format=torch.channels_last)
            assert_same_results(compiled(x), function(x))


def test_a_nested_region(device):
    region = torch.compiler.nested_compile_region(lambda x: functional.rms_norm(x * 2, (4,)).sin())
    (warning,) = left_by(lambda x: region(region(x)), torch.randn(3, 4, device=device, requires_grad=True))
    assert "invoke_subgraph" in warning


def test_what_would_give_wrong_gradients_raises():
    x, hook = torch.randn(3, 4, requires_grad=True), torch.fx.symbolic_trace(lambda x: x.clone())
    with (
        torch.autograd.graph.saved_tensors_hooks(hook, hook),
        pytest.raises(RuntimeError, match="plain functions"),
    ):
        strict(lambda x: functional.rms_norm(x * 2, (4,)))(x)
    with (
        torch._functorch.config.patch(activation_memory_budget=0),
        pytest.raises(RuntimeError, match="budget"),
    ):
        strict(functional.dropout)(x)


def test_an_op_that_needs_nothing_of_a_segment_does_not_cut_it(device):
    x = torch.rand(4, device=device)
    assert split_of(lambda x: (x.sin() + x.lgamma()).exp(), x) == ["aten.lgamma.default", 1]


@pytest.mark.parametrize(
    "function, op",
    [
        (lambda x: x.sin().lgamma(), "lgamma"),
        (lambda x: functional.layer_norm(x, (4,), eps=-1), "layer_norm"),
    ],
)
def test_without_fallback_it_is_an_error(function, op):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf'cobia cannot run aten\.\w*{op}.*"fallback" is False'):
            strict(function)(torch.rand(4))


def test_reading_a_value_is_no_fallback(device):
    x = torch.tensor([2.0, 3.0], device=device)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_matches_eager(lambda x: x * (x + 1).long().max().item(), x)


@pytest.mark.gpu
def test_operands_from_the_cpu():
    def function(x, scalar, vector):
        constants = torch.tensor([1.0, 2.0, 3.0], device="cuda") + torch.arange(3).cuda() * torch.tensor(2.0)
        return (x * scalar + constants + (vector + 1).cuda()).cpu().exp()

    operands = torch.randn(3, device="cuda"), torch.tensor(0.5), torch.randn(3)
    assert_matches_eager(function, *operands)
    assert split_of(function, *operands) == [1, "aten._to_copy.default", 1, "aten._to_copy.default", 1]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"options": {"frozen": True}}, "no option 'frozen'; its options are fallback, freeze, quantize"),
        ({"options": {"freeze": "yes"}}, "freeze must be True or False"),
        ({"mode": "max-autotune-no-cudagraphs"}, "no mode 'max-autotune-no-cudagraphs'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(torch.sin, backend="cobia", **arguments)(torch.ones(2))


def test_a_bad_index_raises():
    lookup, table = strict(functional.embedding), torch.randn(3, 2)
    with pytest.raises(IndexError, match="3"):
        lookup(torch.tensor([3]), table)
    assert_close(lookup(torch.tensor([2]), table), table[2:])


def test_other_backends_trace_as_before():
    seen = []

    def note(graph, inputs):
        seen.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    def function(x):
        return functional.interpolate(functional.scaled_dot_product_attention(x, x, x), scale_factor=2)

    strict(function)(x := torch.randn(1, 2, 4, 8))
    torch.compile(function, backend=torch._dynamo.backends.common.aot_autograd(fw_compiler=note))(x)
    assert seen and not [name for name in seen if "cobia" in name]


def test_the_name_needs_no_import_of_cobia(run_python):
    code = """
        import importlib.metadata, sys, torch

        if importlib.metadata.entry_points(group="torch_dynamo_backends", name="cobia"):
            assert "cobia" not in sys.modules
        else:  # A clone on the path.
            import cobia.torch
        double = torch.compile(lambda x: x * 2, backend="cobia")
        print(double(torch.ones(1)).item(), "cobia.torch" in sys.modules)
    """
    assert run_python(code, emulate=False).stdout.split() == ["2.0", "True"]


def test_explain_shows_both_passes_and_changes_nothing(device):
    class Model(nn.Sequential):
        def forward(self, x, shift):
            return super().forward(x).exp().lgamma() + shift

    model = perturbed(Model(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())).to(device)
    x, before = torch.randn(8, 4, device=device), {name: x.clone() for name, x in model.state_dict().items()}
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="cobia leaves"):
        explanation = explain(model, x, shift=1)
    assert [graph.kind for graph in explanation.graphs] == ["forward", "backward"]
    assert [each.op for each in explanation.fallbacks] == ["aten.lgamma.default", "aten.digamma.default"]
    assert all(each.seconds > 0 for each in explanation.fallbacks)
    text = str(explanation)
    assert "us  Matmul[add]" in text and "aten.lgamma.default (cobia has no such op)" in text
    assert all(torch.equal(x, before[name]) for name, x in model.state_dict().items())
    assert model[0].weight.grad is None and torch.equal(state, torch.get_rng_state())
    with pytest.raises(cb.Error, match="expected a module or a function"):
        explain(3)


@pytest.mark.parametrize("transform", [cb.compile, cb.value_and_grad])
@pytest.mark.parametrize("op", [torch.sin, functional.gelu, nn.Linear(2, 2), lambda x: torch.cat([x, x])])
def test_a_torch_op_on_a_traced_array_points_to_the_backend(transform, op):
    with pytest.raises(TypeError, match=r'torch\.compile\(model, backend="cobia"\)'):
        transform(op)(torch.ones(2))


def test_operators_still_mix_traced_arrays_with_tensors():
    w = torch.full((2,), 3.0)
    assert cb.compile(lambda x: w * x + (w @ x) - (w > x))(torch.ones(2)).tolist() == [8, 8]
