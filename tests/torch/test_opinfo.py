"""PyTorch's own op samples pass through the backend, and between them they reach every op in its table."""

import os
import re

import pytest
import torch
from torch.nn import functional

from cobia.torch.lowerings import TABLE
from tests.torch import opinfo

aten = torch.ops.aten

IN_TORCH = """
    _unsafe_masked_index _upsample_bilinear2d_aa abs acos acosh add addmm all amax amin any arange argmax
    argmin as_strided_scatter asin asinh atan atan2 atanh baddbmm bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor bmm cat ceil clamp clamp_max clamp_min clone constant_pad_nd
    cos cosh cross cumprod cumsum diagonal diagonal_scatter div.floor_rounding dot empty empty_permuted eq
    erf erfc erfinv exp exp2 expand expm1 flip floor floor_divide fmod full full_like gather ge
    grid_sampler_2d grid_sampler_3d gt index_add index_copy index_put index_select isinf isnan le lerp
    linalg.vector_norm log log10 log1p log2 log_softmax logaddexp2 logical_and logical_not logical_or
    logical_xor logsumexp lt masked.argmax masked_scatter max.reduction_no_dim max.reduction_with_dim maximum
    mean min.reduction_no_dim min.reduction_with_dim minimum matmul mm mul mv native_batch_norm ne neg
    new_empty_strided permute pow prod randn reciprocal remainder repeat repeat_interleave roll round
    round.decimals_0 rsqrt scalar_tensor scatter scatter_add scatter_reduce.sum select select_scatter sigmoid
    sign sin sinh slice slice_scatter softmax sort split split_with_sizes sqrt squeeze squeeze.multiple sub
    sum t tan tanh topk transpose tril triu trunc unbind unfold unsqueeze var var_mean view where
"""
IN_FUNCTIONAL = """
    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d
    batch_norm binary_cross_entropy_with_logits conv2d conv_transpose1d cross_entropy dropout elu embedding
    embedding_bag gelu glu group_norm hardsigmoid hardswish hardtanh instance_norm interpolate.nearest
    layer_norm leaky_relu max_pool2d max_pool3d mish mse_loss nll_loss pad.reflect pad.replicate relu
    rms_norm scaled_dot_product_attention silu softplus unfold
"""
NAMES = IN_TORCH.split() + [f"nn.functional.{name}" for name in IN_FUNCTIONAL.split()]


def overloads_without_samples(x, n):
    """Of floats and of integers, each of shape (2, 2, 3)."""
    bits = n << 1, n << n, n >> 1, n >> n, n & 5, n | 5, n ^ 5
    shifts = aten.bitwise_left_shift.Tensor_Scalar(n, 2), aten.bitwise_right_shift.Tensor_Scalar(n, 1)
    scalars = (
        aten.div.Scalar_mode(n, 2, rounding_mode="trunc"),
        n.fmod(2),
        aten.remainder.Scalar_Tensor(7, n + 1),
    )
    scalars += aten.add.Scalar(x, 2, 3), aten.sub.Scalar(x, 2, 3), n % 2, 2**x, x.clamp_max(0), x.clamp_min(0)
    grid = functional.affine_grid(x, [2, 1, 3, 3], align_corners=True)
    layers = (
        torch._weight_norm(x, x[:, :1, :1], 0),
        functional.grid_sample(x[:, None], grid, align_corners=True),
    )
    layers += torch.rnn_tanh(x, x[:1], [x[0].T @ x[1]] * 2, False, 1, 0.0, True, False, False)
    layers += aten._native_batch_norm_legit.no_stats(x, None, None, True, 0.1, 1e-3)[:1]
    layers += (functional.cross_entropy(x, n[:, 0] % 2),)
    images = {1: x, 2: x, 3: x[None]}
    pads = [
        functional.pad(images[rank], (1, 1) * rank, mode)
        for rank in images
        for mode in ("reflect", "replicate")
    ]
    new = torch.empty_strided((2,), (1,), device=x.device).fill_(1), (x.mT.reshape(-1) + 1)
    aten._assert_tensor_metadata(x, dtype=x.dtype)
    return *bits, *shifts, *scalars, *layers, *pads, *new, n.any(), x.sort()[0], x.sort(stable=True)[0]


def on_numbers(x, scale, shift):
    return x.flatten()[1:].repeat(2) * (scale / 3) + shift, x[x.sum(2) > 0].sum(0)


def run_samples(device, count):
    """`count` of each OpInfo's, and then more of those named like an op that none has reached."""
    infos, reached = opinfo.op_infos(), set()
    remaining = {name: opinfo.checks(infos[name], device) for name in NAMES}
    for checks in remaining.values():
        reached.update(*(next(checks, ()) for _ in range(count)))
    operands = (
        torch.randn(2, 2, 3, device=device, requires_grad=True),
        torch.randint(4, (2, 2, 3), device=device),
    )
    reached |= opinfo.check(overloads_without_samples, operands, {})
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        reached |= opinfo.check(on_numbers, (operands[0], 0.7, 0.2), {}, dynamic=True)
    if torch.__version__ < "2.13":  # These specialise a float that is divided, so the op never appears.
        reached.add(aten.true_divide.Tensor)
    for op in TABLE:
        stem = re.sub(r"_backward.*|_forward|(?<=loss)2d|\dd$", "", op.overloadpacket.__name__)
        for name in (name for name in NAMES if stem.strip("_").removeprefix("native_") in name):
            while op not in reached and (ran := next(remaining[name], None)) is not None:
                reached |= ran
    return [name for name in map(str, TABLE.keys() - reached) if device == "cuda" or "cudnn" not in name]


@pytest.mark.timeout(3600)
def test_samples_of_every_op(device, run_python):
    """In a process of its own, since importing the samples changes PyTorch's global state."""
    code = f"""
        from tests.torch.test_opinfo import run_samples

        print(*run_samples("{device}", {10_000 if os.environ.get("COBIA_TEST_LONG") else 1}))
    """
    assert run_python(code, emulate=False, timeout=3600).stdout.strip() == ""
