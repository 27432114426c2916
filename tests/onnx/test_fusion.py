"""What an exporter took apart runs as one op, and a float32 file keeps its meaning in 16 bits."""

import numpy as np
import pytest

import cobia as cb
from tests.onnx.tools import assert_matches, model_of, ops_run, randn

pytestmark = pytest.mark.sampled("cuda", 6)

LOWEST = np.finfo(np.float32).min
NUMBERS = {
    "half": 0.5,
    "one": 1,
    "two": 2,
    "three": 3,
    "zero": 0,
    "eps": 1e-12,
    "root2": 2**0.5,
    "lowest": LOWEST,
}
NUMBERS |= {"minus_inf": -np.inf, "cubic": 0.044715, "tanh_scale": (2 / np.pi) ** 0.5}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()} | {
    "gain": randn(16),
    "shift": -randn(16),
}
CONSTANTS |= {
    "w": randn(16, 16, scale=0.25),
    "merged": np.array([-1, 5, 16]),
    "apart": np.array([2, 3, 16, 5]),
}
CONSTANTS |= {"past": np.tril(np.ones((5, 5), bool)), "nothing": np.zeros((2, 1, 5, 5), np.float32)}
FEED = {"x": randn(2, 3, 5, 16), "seen": (np.arange(5) < np.array([5, 2])[:, None]).reshape(2, 1, 1, 5)}


def layer(body, outputs="float[2, 3, 5, 16] y", opset=13, **constants):
    graph = f"(float[2, 3, 5, 16] x, bool[2, 1, 1, 5] seen) => ({outputs}) {{ {body} }}"
    return model_of(graph, opset, **CONSTANTS | constants)


CENTERED = "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) s = Pow(d, two) "
CENTERED += "v = ReduceMean<axes=[-1]>(s) e = Add(v, eps) r = Sqrt(e)"
SCORES = "kt = Transpose<perm=[0, 1, 3, 2]>(x) scores = MatMul(x, kt) s = Div(scores, three)"
WEIGH = "p = Softmax<axis=-1>(masked) y = MatMul(p, x)"
IDIOMS = {
    "layer norm": (f"{CENTERED} n = Div(d, r) g = Mul(n, gain) y = Add(g, shift)", "LayerNorm("),
    "rms norm": (
        "s = Mul(x, x) v = ReduceMean<axes=[3]>(s) e = Add(v, eps) r = Sqrt(e) "
        "i = Reciprocal(r) n = Mul(x, i) y = Mul(gain, n)",
        "RmsNorm(",
    ),
    "gelu": (
        "a = Div(x, root2) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)",
        "Elementwise[gelu]",
    ),
    "tanh gelu": (
        "a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, tanh_scale) e = Tanh(d) "
        "f = Add(e, one) g = Mul(x, half) y = Mul(g, f)",
        "Elementwise[gelu_tanh]",
    ),
    "linear": ("p = MatMul(x, w) y = Add(shift, p)", "Matmul[add]"),
    "attention": (f"{SCORES} masked = Identity(s) {WEIGH}", "Attention("),
    "empty mask": (f"{SCORES} masked = Add(s, nothing) {WEIGH}", "Attention("),
    "causal fill": (f"{SCORES} masked = Where(past, s, lowest) {WEIGH}", "Attention("),
    "exported attention": (
        """a = Reshape(x, merged) b = Transpose<perm=[0, 2, 1]>(a) kt = Reshape(b, apart)
        q = Mul(x, half) k = Mul(kt, half) s = MatMul(q, k) mask = Where(seen, zero, minus_inf)
        masked = Add(s, mask) p = Softmax(masked) bad = IsNaN(p)
        safe = Where(bad, zero, p) y = MatMul(safe, x)""",
        "Attention(",
    ),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_is_one_step(name, device):
    body, start = IDIOMS[name]
    (step,) = assert_matches(layer(body), FEED, device=device).explain(FEED).steps
    assert step.op.startswith(start)
    assert ("bool" in step.op) == (name == "exported attention") and "5, 5]" not in step.op


@pytest.mark.parametrize("mask", ["past", "open"])
def test_the_attention_op_needs_no_known_mask(mask, device):
    model = layer(f"y = Attention(x, x, x, {mask})", opset=23, open=np.zeros((5, 5), np.float32))
    (step,) = assert_matches(model, FEED, device=device).explain(FEED).steps
    assert step.op.startswith("Attention(") and "5, 5]" not in step.op


def test_a_mask_that_was_expanded_to_every_query_is_shared_by_them(device):
    mask = "all = Expand(seen, square) both = And(all, rows) mask = Where(both, zero, lowest)"
    constants = {"square": np.array([2, 1, 5, 5]), "rows": np.ones((5, 1), bool)}
    model = layer(f"{mask} {SCORES} masked = Add(s, mask) {WEIGH}", **constants)
    making, attending = assert_matches(model, FEED, device=device).explain(FEED).steps
    assert making.op.endswith("[2, 1, 1, 5]") and attending.op.startswith("Attention(")


def test_weights_that_are_read_elsewhere_are_computed_once():
    model = layer(f"{SCORES} masked = Identity(s) {WEIGH}", "float[2, 3, 5, 16] y, float[2, 3, 5, 5] p")
    ops = ops_run(assert_matches(model, FEED), FEED)
    assert ops["Matmul"] == 2 and "Attention" not in ops


def test_a_row_that_the_lowest_float_fills_weighs_its_keys_alike():
    feed = FEED | {"seen": FEED["seen"] & np.array([True, False]).reshape(2, 1, 1, 1)}
    assert_matches(layer(f"{SCORES} masked = Where(seen, s, lowest) {WEIGH}"), feed)
    assert_matches(layer(f"{SCORES} mask = Where(seen, zero, lowest) masked = Add(s, mask) {WEIGH}"), feed)


MASK = "f = Cast<to=1>(seen) hidden = Sub(one, f) mask = Mul(hidden, lowest)"
IN_16_BITS = {
    "a mask of the lowest float": f"""{MASK} h = MatMul(x, w) kt = Transpose<perm=[0, 1, 3, 2]>(x)
        s = MatMul(h, kt) masked = Add(s, mask) {WEIGH}""",
    "the same with no attention": f"{MASK} h = MatMul(x, narrow) masked = Add(h, mask) y = Softmax(masked)",
    "squares that overflow": "h = MatMul(x, large) s = Mul(h, h) t = ReduceSum(s) r = Sqrt(t) y = Div(h, r)",
    "a norm of large values": f"h = MatMul(x, large) {CENTERED.replace('(x', '(h')} y = Div(d, r)",
    "an eps that underflows": "h = MatMul(x, w) z = Mul(h, zero) e = Add(z, eps) r = Div(z, e) y = Add(r, h)",
    "positions": """h = MatMul(x, w) p = Cast<to=1>(positions) a = MatMul(p, frequencies)
        c = Cos(a) y = Mul(h, c)""",
    "a batch of positions": """h = MatMul(x, w) f = Expand(column, batch) a = MatMul(f, late) c = Cos(a)
        t = Transpose<perm=[0, 1, 3, 2]>(c) y = Mul(h, t)""",
    "a square that is spelled twice": "h = MatMul(x, large) a = Neg(h) b = Neg(h) s = Mul(a, b) y = Sqrt(s)",
    "a vector that underflows": "h = MatMul(x, w) r = Mul(h, zero) e = Add(r, tiny) y = Log(e)",
    "a mask in steps": "f = Cast<to=1>(seen) a = Mul(f, step) b = Mul(a, step) y = Mul(b, step)",
    "a weight that overflows": "h = MatMul(x, huge) y = Div(h, million)",
}


@pytest.mark.parametrize("dtype", [cb.float16, cb.bfloat16])
@pytest.mark.parametrize("name", IN_16_BITS)
def test_what_16_bits_would_ruin_stays_wide(name, dtype, device):
    w = CONSTANTS["w"]
    constants = {"narrow": w[:, :5], "large": w * 900, "huge": w * 1e6, "million": np.float32(1e6)}
    constants |= {
        "positions": np.arange(70_001, 70_006)[:, None],
        "frequencies": np.float32([2.0 ** -np.arange(16)]),
    }
    constants |= {"column": constants["frequencies"].T, "batch": np.array([2, 1, 1, 1])}
    constants |= {
        "late": np.float32([[3001, 3003, 3005, 3007, 3009]]),
        "tiny": np.full(16, 1e-10, np.float32),
    }
    constants |= {"step": np.float32(201)}
    feed = FEED | {"x": FEED["x"] / 2, "seen": FEED["seen"] & np.array([True, False]).reshape(2, 1, 1, 1)}
    model = layer(IN_16_BITS[name], "float[] y", **constants)
    assert_matches(model, feed, device=device, dtype=dtype, tolerance=4 * 2.0**-dtype.digits)


@pytest.mark.parametrize("scale", [1, 1e6])
def test_large_weights_are_rounded_if_they_fit(scale, device):
    model = model_of(
        "(int64[N] ids) => (float[N, 64] y) { h = Gather(table, ids) p = MatMul(h, w) y = Add(p, h) }",
        table=randn(3, 64),
        w=randn(64, 64, scale=scale),
    )
    feed = {"ids": np.array([2, 0])}
    steps = assert_matches(model, feed, device=device, dtype=cb.float16, tolerance=3e-3).explain(feed).steps
    assert any(("float16" if scale == 1 else "float32") + "[64, 64]" in step.op for step in steps)


def test_a_table_of_whole_numbers_stays_exact():
    graph = "(int64[N] i) => (int64[N] y) { f = Gather(table, i) y = Cast<to=7>(f) }"
    assert_matches(
        model_of(graph, table=np.arange(5000, dtype=np.float32)), {"i": np.array([4001])}, dtype="float16"
    )


def test_a_file_in_16_bits_keeps_its_own_choices():
    model = model_of("(float16[2] x) => (float[2] y) { w = Cast<to=1>(x) y = Mul(w, w) }")
    feed = {"x": np.float16([300, 3])}
    assert_matches(model, feed, dtype=cb.float16)
    with pytest.raises(cb.Error, match="dtype=bfloat16 is for a float32 file, and this one has float16"):
        cb.onnx.load(model, "cpu", cb.bfloat16)
