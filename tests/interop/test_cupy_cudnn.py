"""The replacements for `cupy.cudnn`, called as SigPy calls them."""

import numpy as np
import pytest
import torch

from cobia.compat import cupy_cudnn
from tests.interop.libraries import library_named
from tests.interop.test_arrays import whole

FORWARD = {"auto_tune": False, "tensor_core": "auto"}
BACKWARD = FORWARD | {"deterministic": True}


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def xp(request):
    return np if request.param == "numpy" else library_named("cupy").cupy


@pytest.mark.parametrize("last", [False, True], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_three_directions_on_awkward_views(xp, rank, last):
    pad, stride, dilation = (1, 2, 0)[:rank], (2, 1, 2)[:rank], (1, 2, 1)[:rank]
    x, w = (
        torch.tensor(whole(*lead, *size[:rank]), requires_grad=True)
        for lead, size in [((2, 4), (8, 7, 6)), ((6, 2), (3, 2, 3))]
    )
    y = getattr(torch, f"conv{rank}d")(x, w, None, stride, pad, dilation, 2)
    gy, per_output, per_input = torch.tensor(whole(*y.shape)), whole(6), whole(4)
    gx, gw = torch.autograd.grad(y, (x, w), gy)

    def laid_out(tensor):
        return xp.asarray((tensor.movedim(1, -1) if last else tensor).detach().contiguous().numpy())

    def plus(tensor, bias):
        return laid_out(tensor + torch.tensor(bias).reshape(-1, *[1] * rank))

    both = (laid_out(x) + 1j * 5).astype(np.complex64), (5 + 1j * laid_out(gy)).astype(np.complex64)
    image, cotangent, filters = both[0].real, both[1].imag, xp.flip(xp.flip(laid_out(w)).copy())
    window = pad, stride, dilation, 2
    layouts = dict.fromkeys(["d_layout", "w_layout"], cupy_cudnn.CUDNN_TENSOR_NHWC) if last else {}
    for function, operands, options, wanted in [
        (cupy_cudnn.convolution_forward, (image, filters, None), FORWARD, laid_out(y)),
        (
            cupy_cudnn.convolution_forward,
            (image, filters, xp.asarray(per_output)),
            FORWARD,
            plus(y, per_output),
        ),
        (cupy_cudnn.convolution_backward_data, (filters, cotangent, None), BACKWARD, laid_out(gx)),
        (
            cupy_cudnn.convolution_backward_data,
            (filters, cotangent, xp.asarray(per_input)),
            BACKWARD,
            plus(gx, per_input),
        ),
        (cupy_cudnn.convolution_backward_filter, (image, cotangent), BACKWARD, laid_out(gw)),
    ]:
        out = xp.full(wanted.shape, 7j, np.complex64)
        assert function(*operands, out.real, *window, **options, **layouts) is None
        assert abs(out - (wanted + 7j)).max() < 1e-4


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"y": np.zeros((1, 1, 2, 2), np.float32)}, "out has shape"),
        ({"b": whole(2)}, "b must have shape"),
        ({"tensor_core": True}, "tensor_core must be"),
        ({"d_layout": 2}, "a layout must be"),
        ({"x": whole(3, 3)}, "spatial dimensions"),
    ],
)
def test_bad_input(changes, words):
    out = np.zeros((1, 1, 3, 3), np.float32)
    given = {"x": whole(1, 1, 3, 3), "W": whole(1, 1, 1, 1), "b": None, "y": out, "groups": 1}
    given |= {"pad": (0, 0), "stride": (1, 1), "dilation": (1, 1)} | FORWARD | changes
    with pytest.raises(ValueError, match=words):
        if "b" in changes:
            cupy_cudnn.convolution_backward_data(**given, deterministic=False)
        else:
            cupy_cudnn.convolution_forward(**given)
    assert not out.any()
