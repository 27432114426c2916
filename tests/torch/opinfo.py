"""Running the samples of PyTorch's own op tests through the backend."""

import operator
import random
import re
import warnings

import torch
from torch.utils import _pytree as pytree

from cobia.torch.program import observer
from cobia.torch.segment import Segment
from tests.torch.tools import pull_back, tensors

_TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
# Their OpInfos wrap them in a function that sets the seed, which Dynamo cannot trace.
_SEEDED = ("randn", "nn.functional.dropout", "nn.functional.scaled_dot_product_attention")


def op_infos():
    """By their full names. Importing them takes seconds."""
    from torch.testing._internal.common_methods_invocations import op_db

    torch._C._set_cudnn_allow_tf32(False)  # The import has frozen the flags of `torch.backends`.
    return {info.full_name: info for info in op_db}


def checks(info, device, dtype=torch.float32):
    """`check` of each sample, in a seeded random order. An op that takes no floats gets integers."""
    dtype = dtype if dtype in info.supported_dtypes(device) else torch.int64
    requires_grad = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    samples = list(info.sample_inputs(device, dtype, requires_grad=requires_grad and dtype.is_floating_point))
    random.Random(info.full_name).shuffle(samples)
    for sample in samples:
        is_random = re.search("rand|dropout|empty", info.name) or sample.kwargs.get("dropout_p")
        function = operator.attrgetter(info.name)(torch) if info.name in _SEEDED else info.op
        try:
            yield check(function, (sample.input, *sample.args), sample.kwargs, compares=not is_random)
        except Exception as error:
            error.add_note(f"{info.full_name}: {sample.summary()}")
            raise


def check(function, args, kwargs, *, compares=True, dynamic=None):
    """Compare results, gradients and what is written with eager PyTorch's. Gives the ops that cobia ran."""
    ran = set()

    def note(program, part, inputs):
        results = part(inputs)
        ran.update(node.target for node in part.nodes if isinstance(part, Segment))
        return results

    def run(function):
        own_args, own_kwargs = inputs = pytree.tree_map_only(torch.Tensor, _copy, (args, kwargs))
        results = tensors(function(*own_args, **own_kwargs))
        if any(y.requires_grad for y in results):
            pull_back(results)
        return results, tensors(inputs), [x.grad for x in tensors(inputs) if x.requires_grad]

    torch._dynamo.reset()
    compiled = torch.compile(
        lambda *args, **kwargs: function(*args, **kwargs), backend="cobia", dynamic=dynamic
    )
    with warnings.catch_warnings(), torch.autograd.set_multithreading_enabled(False):
        warnings.simplefilter("ignore")
        expected = run(function)
        found = observer.call_with(note, run, compiled)
    for what, ours, theirs in zip(("result", "input", "gradient"), found, expected, strict=True):
        for position, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            if compares:
                _compare(a, b, f"{what} {position}")
            elif what == "result":
                assert (a.shape, a.dtype) == (b.shape, b.dtype)
    return ran


def _copy(x):
    """With the same strides and offset."""
    if x.layout is not torch.strided or x.is_conj() or x.is_neg():
        return x.detach().clone().requires_grad_(x.requires_grad)
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def _compare(a, b, what):
    if a is None or b is None:  # A gradient that is known to be zero may be left out.
        assert not any(x is not None and x.any() for x in (a, b)), what
        return
    tolerance = _TOLERANCES.get(b.dtype, 1e-5 if b.is_floating_point() or b.is_complex() else 0)
    scale = b.detach().to_dense().abs().nan_to_num(0, 0, 0).max().item() if tolerance and b.numel() else 0
    torch.testing.assert_close(
        a, b, rtol=0, atol=tolerance * max(scale, 0.1), equal_nan=True, msg=lambda text: f"{what}: {text}"
    )
