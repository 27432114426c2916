"""The names that are kept for good. Add one here only on purpose, and never take one out.

`cudnn/test_raw.py` holds `cobia.cudnn.raw` to cuDNN's headers, and `capi/test_build.py` pins the C symbols.
"""

import importlib
import re

import pytest

from tests.conftest import ROOT

RELEASED = {
    "cobia": """
        Error Tensor abs adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d add affine_grid all amax amin any arange argmax argmin asarray
        avg_pool1d avg_pool2d avg_pool3d batch_norm bfloat16 bitwise_and bitwise_not bitwise_or bool cat
        causal_mask chunk clamp compile conv1d conv2d conv3d conv_backward_bias conv_backward_data
        conv_backward_filter conv_transpose1d conv_transpose2d conv_transpose3d cos cross_entropy ctc_loss
        cuda cumsum div dropout elu embedding empty empty_like eq exp explain flip float16 float32 float64
        full full_like gather ge gelu get_rng_state grid_sample group_norm gru gt hardtanh index_copy
        index_select instance_norm int32 int64 layer_norm le leaky_relu linear local_response_norm log
        log_softmax logsumexp lstm lt manual_seed masked_fill matmul max_pool1d max_pool2d max_pool3d maximum
        mean minimum models mul multi_head_attention multinomial ne neg norm ones ones_like options pad pow
        prod rand rand_like randn randn_like relu rms_norm rnn rope rope_tables rsqrt
        scaled_dot_product_attention scatter set_rng_state sigmoid silu sin softmax split sqrt square stack
        streaming sub sum tanh topk tril triu uint8 value_and_grad var vjp where zeros zeros_like
    """,
    "cobia.compat.cupy_cudnn": """
        CUDNN_TENSOR_NCHW CUDNN_TENSOR_NHWC convolution_backward_data convolution_backward_filter
        convolution_forward
    """,
    "cobia.cuda": "Stream empty_cache is_available memory_stats synchronize",
    "cobia.cudnn": """
        Activation CTCLoss Convolution CudnnError Dropout FilterDescriptor Graph Handle LRN OpTensor Pooling
        RNN Reduction SpatialTransformer TensorDescriptor add_tensor batch_norm_backward batch_norm_inference
        batch_norm_training enums raw scale_tensor set_tensor softmax_backward softmax_forward
        transform_tensor
    """,
    "cobia.cudnn.enums": """
        ActivationMode BackwardDataAlgorithm BackwardFilterAlgorithm BatchNormMode CTCAlgorithm
        ConvolutionMode ForwardAlgorithm LossNormalization MathType OpTensorMode PoolingMode RNNAlgorithm
        RNNBias RNNMode ReductionMode SoftmaxAlgorithm SoftmaxMode
    """,
    "cobia.models": "load load_weights",
    "cobia.streaming": "Conv1d ConvTranspose1d RingCache",
    "cobia.torch": "",
    "cobia.onnx": "",
}
# Since the release. A release moves them up.
ADDED = {
    "cobia": """
        QuantizedWeight quantize_weight quantized_linear
        acos acosh addmm argsort asin asinh atan atan2 atanh baddbmm binary_cross_entropy_with_logits
        bitwise_left_shift bitwise_right_shift bitwise_xor bmm ceil cosh cumprod einsum embedding_bag erf
        erfinv expm1 floor floor_divide fmod fold fractional_max_pool2d fractional_max_pool3d glu hardsigmoid
        hardswish index_add index_put int16 int8 interpolate isfinite isinf isnan l1_loss lerp log10 log1p
        log2 logical_and logical_not logical_or logical_xor lp_pool1d lp_pool2d lp_pool3d max max_unpool1d
        max_unpool2d max_unpool3d min mish mse_loss nan_to_num nll_loss nonzero normalize one_hot
        pixel_shuffle pixel_unshuffle prelu reciprocal relu6 remainder repeat_interleave roll round
        scatter_add scatter_reduce selu sign sinh softplus sort std tan tile trunc unfold
        export load_exported
    """,
    "cobia.cuda": "reset_peak_memory_stats",
    "cobia.models": "save_weights",
    "cobia.onnx": "Backend load",
    "cobia.torch": "backend explain export prepare",
}


def exports(module):
    if module.__name__ == "cobia.cudnn.enums":  # It has no `__all__`: each of its classes is public.
        classes = {name: value for name, value in vars(module).items() if isinstance(value, type)}
        return [
            name for name, kind in classes.items() if kind.__module__ == module.__name__ and name[0] != "_"
        ]
    return module.__all__


@pytest.mark.parametrize("name", RELEASED)
def test_a_public_module_exports_just_these(name):
    module, expected = importlib.import_module(name), f"{RELEASED[name]} {ADDED.get(name, '')}".split()
    assert sorted(exports(module)) == sorted(expected)
    assert [each for each in expected if not hasattr(module, each)] == []


def test_the_manual_lists_the_public_modules():
    text = (ROOT / "docs" / "architecture.md").read_text()
    assert set(re.findall(r"^\| `(cobia[\w.]*)` \|", text, re.MULTILINE)) == {*RELEASED, "cobia.cudnn.raw"}
