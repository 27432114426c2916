"""Single nodes against onnxruntime, in the forms that ONNX's own suite leaves out."""

import itertools
import re

import numpy as np
import onnx
import pytest

import cobia as cb
from tests.conftest import ROOT
from tests.onnx.tools import assert_close, assert_matches, model_of, node_model, ops_run, oracle, randn
from tools import onnx_ops

pytestmark = pytest.mark.sampled("cuda", 40)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def floats(*values):
    return np.array(values, np.float32)


def case(op, feed, **settings):
    return op, feed, settings


def older_opsets():
    x = randn(2, 3, 4)
    for op, (opset, axis) in itertools.product(
        ["Softmax", "LogSoftmax", "Hardmax"], [(11, None), (11, -1), (13, 1)]
    ):
        yield case(op, {"x": x}, opset=opset, axis=axis)
    yield case("ReduceSum", {"x": x}, opset=11, axes=[0, -1], keepdims=0)
    yield case("ReduceMax", {"x": x}, opset=17, axes=[1])
    yield case("Squeeze", {"x": x[:1, :, None]}, opset=11, axes=[-2])
    yield case("Unsqueeze", {"x": x}, opset=11, axes=[-1, 0])
    yield case("Split", {"x": x}, outputs=2, opset=11, split=[1, 3], axis=2)
    yield case("Split", {"x": x}, outputs=2, opset=13, axis=-1)
    yield case("Dropout", {"x": x}, opset=11, ratio=0.3)
    yield case("BatchNormalization", {"x": x} | dict.fromkeys("sbmv", np.abs(randn(3))), opset=11)
    yield case("GridSample", {"x": randn(1, 2, 4, 5), "g": randn(1, 3, 3, 2)}, opset=16, mode="bicubic")
    yield case("BatchNormalization", {"x": randn(4)} | dict.fromkeys("sbmv", floats(2)))
    yield case("Relu", {"x": x}, opset=7)


def movement():
    x = randn(3, 5)
    for start, end, step in [(-9, -99, -1), (99, 0, -2), (-1, -(2**63), -1), (1, 2**63 - 1, 3), (4, 2, 1)]:
        yield case("Slice", {"x": x, "s": ints(start), "e": ints(end), "a": ints(1), "t": ints(step)})
    for mode in ("constant", "edge", "reflect", "wrap"):
        yield case("Pad", {"x": x, "pads": ints(0, -1, 2, 2)}, opset=19, mode=mode)
    for index in (
        ints(1, 2, 3),
        ints(-2, -1),
        ints(-1, 0),
        ints(1, 2, 3, 4).reshape(2, 2),
        np.array(-1),
        ints(),
    ):
        yield case("Gather", {"x": x, "i": index}, constants=["i"], axis=1)
    yield case("LRN", {"x": randn(1, 6, 2, 2)}, size=3, alpha=0.5)
    yield case("Div", {"a": ints(7, -7), "b": np.array(-2)}, constants=["b"])
    yield case("Less", {"a": np.array(0.5, np.float32), "b": x}, constants=["a"])
    yield case("Add", {"a": floats(1, 2), "b": floats(3).reshape(1, 1, 1)}, constants=["b"])
    yield case("Range", {"a": np.array(9), "b": np.array(-2), "c": np.array(-4)})


def windows():
    x, w = randn(2, 4, 7, 8), randn(4, 2, 3, 2)
    paddings = [
        {"pads": [0, 1, 2, 0]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"pads": [1, 1, 1, 1]},
    ]
    for padding in paddings:
        settings = {"strides": [2, 1 if "auto_pad" in padding else 3], **padding}
        for op in ("Conv", "ConvTranspose"):
            yield case(op, {"x": x, "w": w, "b": randn(4)}, group=2, **settings)
        for ceil_mode in (0, 1)[: 1 + ("pads" in padding)]:
            pool = {"kernel_shape": [3, 3], "ceil_mode": ceil_mode, "opset": 19, **settings}
            yield case("MaxPool", {"x": x}, outputs=2, storage_order=ceil_mode, **pool)
            for include in (0, 1):
                yield case("AveragePool", {"x": x}, count_include_pad=include, **pool)
    yield case("ConvTranspose", {"x": x, "w": w}, strides=[2, 2], output_shape=[14, 16])
    yield case("ConvTranspose", {"x": x, "w": w}, strides=[2, 2], output_padding=[1, 0], dilations=[2, 1])


def resizing():
    modes = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
    targets = [
        {"scales": floats(1, 1, 2, 3)},
        {"scales": floats(1, 1, 0.7, 1.3)},
        {"scales": None, "sizes": ints(1, 2, 1, 9)},
    ]
    for mode, coordinates, target in itertools.product(["nearest", "linear", "cubic"], modes, targets):
        feed = {"x": randn(1, 2, 5, 6), "roi": None, **target}
        yield case("Resize", feed, opset=19, mode=mode, coordinate_transformation_mode=coordinates)
    yield case("Resize", {"x": randn(1, 2, 600), "roi": None, "s": floats(1, 1, 1 / 300)}, mode="linear")
    yield case("Resize", {"x": randn(1, 2, 3, 3), "roi": floats(), "s": floats(1, 1, 2, 2)}, opset=11)


def recurrent():
    for (op, gates), direction in itertools.product(
        [("LSTM", 4), ("GRU", 3), ("RNN", 1)], ["reverse", "bidirectional"]
    ):
        ways, outputs = 1 + (direction == "bidirectional"), 2 + (op == "LSTM")
        feed = {
            "x": randn(5, 3, 2),
            "w": randn(ways, 4 * gates, 2),
            "r": randn(ways, 4 * gates, 4, scale=0.4),
        }
        feed |= {
            "b": randn(ways, 8 * gates),
            "lengths": ints(5, 2, 4, dtype=np.int32),
            "h": randn(ways, 3, 4),
        }
        unusual = [
            {},
            {"clip": 0.5},
            *{
                "LSTM": [
                    {"input_forget": 1},
                    {
                        "activations": ["HardSigmoid", "Softsign", "Tanh"] * ways,
                        "activation_alpha": [0.3] * ways,
                        "activation_beta": [0.4] * ways,
                    },
                ],
                "GRU": [{"linear_before_reset": 1}],
                "RNN": [{"activations": ["Relu"] * ways}],
            }[op],
        ]
        for settings in unusual:
            yield case(
                op, feed, outputs=outputs, hidden_size=4, direction=direction, constants="wrb", **settings
            )


def microsoft():
    def ms(op, feed, **settings):
        return case(f"com.microsoft.{op}", feed, **settings)

    x, row, bias = randn(2, 3, 16), randn(16), randn(48)
    yield ms("Gelu", {"x": x})
    yield ms("QuickGelu", {"x": x}, alpha=1.5)
    yield from (ms(op, {"x": x, "b": row}) for op in ("BiasGelu", "FastGelu"))
    yield ms("FusedMatMul", {"a": x, "b": x[::-1]}, transB=1, alpha=0.5)
    yield ms("FusedMatMul", {"a": randn(3, 2, 4), "b": randn(2, 3, 5)}, transA=1, transBatchA=1)
    yield case("SimplifiedLayerNormalization", {"x": x, "w": row}, epsilon=0.1)
    skip = {"x": x, "skip": x[::-1], "gamma": row}
    yield ms("SkipLayerNormalization", skip | {"beta": -row, "bias": row * 2}, outputs=["y", "", "", "sum"])
    yield ms("SkipSimplifiedLayerNormalization", skip, outputs=["y", "", "", "sum"], epsilon=0.1)
    seen, ids = ints([1, 1, 1], [1, 1, 0], dtype=np.int32), ints([4, 0, 2], [1, 1, 3], dtype=np.int32)
    tables = {
        "words": randn(5, 16),
        "positions": randn(7, 16),
        "segments": randn(2, 16),
        "gamma": row,
        "beta": -row,
    }
    yield ms("EmbedLayerNormalization", {"ids": ids, "types": seen, **tables, "mask": seen}, outputs=2)
    qkv, past = {"q": x, "k": x[::-1], "v": -x}, {"past_k": randn(2, 2, 4, 8), "past_v": -randn(2, 2, 4, 8)}
    for mask in (None, seen, ints(3, 1, dtype=np.int32)):
        yield ms(
            "MultiHeadAttention", qkv | {"bias": bias, "mask": mask, "added": randn(1, 2, 3, 3)}, num_heads=2
        )
        yield ms(
            "Attention",
            {"x": x, "w": randn(16, 48, scale=0.3), "b": bias, "mask": mask},
            num_heads=2,
            scale=0.2,
        )
    yield ms(
        "MultiHeadAttention", qkv | dict.fromkeys("abc") | past, outputs=3, num_heads=2, unidirectional=1
    )
    feed = {"x": x, "w": randn(16, 48, scale=0.3), "b": bias, "mask": None, "past": randn(2, 2, 2, 4, 8)}
    yield ms("Attention", feed, outputs=2, num_heads=2, unidirectional=1)
    angles = {"cos": np.cos(randn(9, 8)), "sin": np.sin(randn(9, 8))}
    for positions, interleaved in [(ints(2), 0), (ids.astype(np.int64), 1)]:
        yield ms(
            "RotaryEmbedding", {"x": randn(2, 3, 32), "at": positions, **angles}, interleaved=interleaved
        )
    for (length, held, valid), window in itertools.product([(3, 0, (3, 3)), (1, 4, (5, 5))], (-1, 2)):
        feed = {"q": randn(2, length, 32), "k": randn(2, length, 16), "v": -randn(2, length, 16)}
        feed |= {"past_k": randn(2, 1, held, 16), "past_v": -randn(2, 1, held, 16)}
        feed |= {
            "lengths": ints(*valid, dtype=np.int32) - 1,
            "total": np.array(held + length, np.int32),
            **angles,
        }
        yield ms(
            "GroupQueryAttention",
            feed,
            outputs=3,
            num_heads=2,
            kv_num_heads=1,
            do_rotary=1,
            local_window_size=window,
        )


def signals():
    yield case("STFT", {"x": randn(2, 40, 1), "step": np.array(3), "window": randn(10)}, constants=["window"])
    yield case("DFT", {"x": randn(2, 6, 2), "length": np.array(8)}, opset=17, inverse=1)


def detection():
    corners = np.abs(randn(2, 2500, 2))
    boxes = np.concatenate([corners, corners + randn(2, 2500, 2)[::-1] / 2], -1)
    for most, least_score in [(9000, None), (5, floats(0.5)), (5, floats(9))]:
        feed = {"boxes": boxes, "scores": randn(2, 2, 2500), "most": ints(most), "iou": floats(0.3)}
        yield case("NonMaxSuppression", feed | {"least": least_score})


def quantized():
    a, b = (np.abs(randn(*shape) * 60).astype(np.uint8) for shape in [(2, 3, 8), (8, 4)])
    yield case("MatMulInteger", {"a": a, "b": b, "az": np.array(9, np.uint8), "bz": b[0]})
    yield case("DynamicQuantizeLinear", {"x": randn(4, 5)}, outputs=3)
    yield case("DequantizeLinear", {"x": a, "scale": floats(1, 2, 3), "zero": a[0, :, 0]}, constants=["x"])


FAMILIES = older_opsets, movement, windows, resizing, recurrent, microsoft, signals, detection, quantized
CASES = {f"{each[0]}-{family.__name__}-{at}": each for family in FAMILIES for at, each in enumerate(family())}


@pytest.mark.parametrize("name", CASES)
def test_a_node_matches_onnxruntime(name, device):
    op, feed, settings = CASES[name]
    with cb.options(tune=False):
        assert_matches(*node_model(op, feed, **settings), device=device, tolerance=2e-5)


def test_an_even_lrn_window_reaches_further_up():
    x = randn(1, 4, 1, 1)
    model, feed = node_model("LRN", {"x": x}, size=2, alpha=2.0, beta=1.0)
    assert_close(
        cb.onnx.load(model, "cpu").run(None, feed),
        [x / (1 + x**2 + np.pad(x[:, 1:] ** 2, [(0, 0), (0, 1), (0, 0), (0, 0)]))],
    )


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_padding_wider_than_the_input(mode):
    model, feed = node_model("Pad", {"x": randn(1, 3), "pads": ints(2, 7, 0, 5)}, opset=19, mode=mode)
    assert_close(cb.onnx.load(model, "cpu").run(None, feed), [np.pad(feed["x"], [(2, 0), (7, 5)], mode)])


def test_a_causal_mask_with_no_agreed_corner_is_refused():
    feed = {"q": randn(1, 2, 4), "k": randn(1, 3, 4), "v": randn(1, 3, 4)}
    model, feed = node_model("com.microsoft.MultiHeadAttention", feed, num_heads=2, unidirectional=1)
    with pytest.raises(NotImplementedError, match="as many new keys as queries"):
        cb.onnx.load(model, "cpu").run(None, feed)


def test_group_norm_had_a_scale_for_each_group():
    x, scale = randn(2, 4, 3), floats(2, 3)
    model, feed = node_model("GroupNormalization", {"x": x, "s": scale, "b": -scale}, opset=18, num_groups=2)
    each = scale.repeat(2)
    newer = node_model("GroupNormalization", {"x": x, "s": each, "b": -each}, opset=21, num_groups=2)
    assert_close(cb.onnx.load(model, "cpu").run(None, feed), oracle(newer[0]).run(None, newer[1]))


def test_random_ops_draw_anew_and_follow_the_seed(device):
    model = cb.onnx.load(
        model_of(
            """(float[N] p) => (float[N] drawn, float[N] normal, float[4000] uniform) {
        drawn = Bernoulli(p)
        normal = RandomNormalLike<mean=3.0, scale=2.0>(p)
        uniform = RandomUniform<shape=[4000], low=1.0, high=5.0>()
    }""",
            opset=22,
        ),
        device,
    )
    feed = {"p": np.full(4000, 0.5, np.float32)}
    cb.manual_seed(1)
    first, second = model.run(None, feed), model.run(None, feed)
    np.testing.assert_allclose(
        [[x.mean(), x.std()] for x in first], [[0.5, 0.5], [3, 2], [3, 4 / 12**0.5]], 0.06
    )
    cb.manual_seed(1)
    assert_close(model.run(None, feed), first, 0)
    assert not any(map(np.array_equal, first, second))


@pytest.mark.parametrize(
    ("mode", "coordinates"),
    [("nearest", "asymmetric"), ("nearest", "half_pixel"), ("linear", "align_corners")],
)
def test_a_usual_resize_is_one_resampling(mode, coordinates):
    feed = {"x": randn(1, 2, 5, 6), "roi": None, "scales": floats(1, 1, 2, 2)}
    model, feed = node_model(
        "Resize", feed, constants=["scales"], mode=mode, coordinate_transformation_mode=coordinates
    )
    assert ops_run(cb.onnx.load(model, "cpu"), feed) == {"Resample": 1}


def test_the_manual_has_the_table_that_the_code_gives():
    if not onnx.__version__.startswith(onnx_ops.VERSION):
        pytest.skip(f"the table is that of onnx {onnx_ops.VERSION}")
    table = re.search(
        r"^\| Ops \|.*?\n(?=\n|\Z)", (ROOT / "docs/onnx.md").read_text(), re.MULTILINE | re.DOTALL
    )
    assert table[0] == onnx_ops.table(), "run `python tools/onnx_ops.py`"
