"""Sizes on the host, cuts where they depend on data, and subgraphs."""

import numpy as np
import pytest

import cobia as cb
from cobia.compiler import tracer
from cobia.onnx import interpreter
from tests.onnx.tools import assert_close, assert_matches, cuts, model_of, ops_run, randn

pytestmark = pytest.mark.sampled("cuda", 3)


@pytest.fixture
def traces(monkeypatch):
    made, trace = [], tracer.trace
    monkeypatch.setattr(tracer, "trace", lambda *args: made.append(args) or trace(*args))
    return made


def test_shape_arithmetic_leaves_no_kernel(device):
    model = model_of("""(float[N, ?, 4] x) => (float[?, ?] y) {
        shape = Shape(x)
        first = Constant<value_ints=[0]>()
        rest = Constant<value_ints=[-1]>()
        rows = Gather(shape, first)
        flat = Concat<axis=0>(rows, rest)
        size = ReduceProd<keepdims=0>(shape)
        count = Cast<to=1>(size)
        root = Sqrt(count)
        merged = Reshape(x, flat)
        y = Div(merged, root)
    }""")
    feeds = [{"x": randn(*shape, 4)} for shape in [(2, 3), (5, 1), (2, 0)]]
    loaded = assert_matches(model, *feeds, device=device)
    assert ops_run(loaded, feeds[0]) == {"Elementwise": 1} and cuts(loaded, feeds[0]) == []
    assert loaded.inputs[0][:3] == ("x", ("N", None, 4), cb.float32)


DURATIONS = """(float[N] durations, float[N] x) => (float[T] y) {
    frames = Ceil(durations)
    total = ReduceSum<keepdims=0>(frames)
    zero = Constant<value_float=0.0>()
    one = Constant<value_float=1.0>()
    times = Range(zero, total, one)
    scale = ReduceMax<keepdims=0>(x)
    y = Mul(times, scale)
}"""


def test_only_the_size_is_read_back_and_traced_for(device, traces):
    feeds = [
        {"durations": np.array(each, np.float32), "x": randn(2) * each[0]}
        for each in ([1, 2], [2, 1], [4, 2])
    ]
    loaded = assert_matches(model_of(DURATIONS), *feeds, device=device)
    assert cuts(loaded, feeds[0]) == ["read back 'total'"]
    assert len(traces) == 3  # The first segment once, and the second for 3 and for 6.


def test_independent_cuts_share_their_segments(device, traces):
    model = model_of("""(float[N] x) => (int64[1, ?] both) {
        a = Relu(x)
        above = NonZero(a)
        minus = Neg(x)
        b = Relu(minus)
        below = NonZero(b)
        both = Concat<axis=1>(above, below)
    }""")
    loaded = assert_matches(model, {"x": randn(9)}, device=device)
    assert len(traces) == 2 and len(cuts(loaded, {"x": np.zeros(9, np.float32)})) == 2


def test_weights_stay_constants_after_a_cut():
    model = model_of(
        """(float[N, 64] x, bool[N] keep) => (float[?, 64] y) {
        doubled = Add(w, w)
        rows = Compress<axis=0>(x, keep)
        y = MatMul(rows, doubled)
    }""",
        w=randn(64, 64),
    )
    feed = {"x": randn(3, 64), "keep": np.array([True, False, True])}
    assert ops_run(assert_matches(model, feed), feed) == {"Matmul": 1}


@pytest.mark.parametrize(
    "body",
    [
        "above = Greater(w, x) y = NonZero(above)",
        "above = Relu(w) at = NonZero(above) y = Neg(at)",
        "most = ReduceMax<keepdims=0>(w) size = Size(w) n = Cast<to=7>(most) y = Range(n, size, n)",
        """most = ReduceMax<keepdims=0>(w) c = Cast<to=9>(most)
        y = If(c) <then_branch = a() => (int64[2] t) { t = Shape(w) },
                   else_branch = b() => (int64[0] t) { t = Shape(x) }>""",
    ],
)
def test_a_size_that_follows_from_weights(body, device):
    model = model_of(f"(float x) => (int64[] y) {{ {body} }}", w=randn(64, 64))
    assert_matches(model, {"x": np.array(1, np.float32)}, device=device)


def branches(condition):
    return model_of(f"""(float[N] x) => (float[?] z) {{
        two = Constant<value_int=2>()
        zero = Constant<value_float=0.0>()
        count = Size(x)
        total = ReduceSum<keepdims=0>(x)
        c = {condition}
        y = If(c) <
            then_branch = a() => (float[?] t) {{ t = Exp(x) }},
            else_branch = b() => (float[?] t) {{ t = Concat<axis=0>(x, x) }}
        >
        z = Neg(y)
    }}""")


@pytest.mark.parametrize(
    ("condition", "lines"), [("Less(count, two)", []), ("Less(total, zero)", ["read back 'c'"])]
)
def test_a_branch_fuses_with_what_follows(condition, lines, device):
    feeds = [{"x": np.array(each, np.float32)} for each in ([-1], [1, 2, 3], [-1, -2, -3], [4])]
    loaded = assert_matches(branches(condition), *feeds, device=device)
    assert cuts(loaded, feeds[0]) == lines
    assert ops_run(loaded, feeds[0])["Elementwise"] == 1


def test_a_branch_with_cuts_of_its_own(device):
    model = model_of("""(bool c, float[N] x, int64[1] n) => (float[?] y) {
        y = If(c) <
            then_branch = a() => (float[?] t) {
                zero = Constant<value_float=0.0>()
                keep = Greater(x, zero)
                t = Compress(x, keep)
            },
            else_branch = b() => (float[?] t) { t = Tile(x, n) }
        >
    }""")
    feeds = [
        {"c": np.array(c), "x": randn(6), "n": np.array([n])} for c, n in [(True, 1), (False, 2), (False, 3)]
    ]
    assert_matches(model, *feeds, device=device)


LOOP = """(int64 most, bool start, float[2] x, float limit) => (float[2] last, float[?, 2] every) {
    last, every = Loop(most, start, x) <
        body = b(int64 i, bool on, float[2] before) => (bool more, float[2] after, float[2] seen) {
            step = Cast<to=1>(i)
            grown = Mul(before, x)
            after = Add(grown, step)
            total = ReduceSum<keepdims=0>(after)
            more = Less(total, limit)
            seen = Neg(before)
        }
    >
}"""


def test_a_loop_compiles_its_body_once(device, traces):
    def feed(most, start, limit):
        return {
            "most": np.array(most),
            "start": np.array(start),
            "x": np.float32([1, 2]),
            "limit": np.array(limit, np.float32),
        }

    loaded = assert_matches(model_of(LOOP), feed(12, True, 1e9), device=device)
    assert len(traces) == 2  # The body, and the outputs.
    assert_matches(model_of(LOOP), feed(9, True, 20), device=device)
    for empty in (feed(0, True, 1), feed(5, False, 1)):
        assert_close(loaded.run(None, empty), [empty["x"], np.zeros((0, 2), np.float32)])


def test_a_loop_with_no_condition_stops_when_its_body_says():
    model = model_of("""(int64 n, int64[1] last) => (int64[?, 1] y) {
        y = Loop(n, "") <body = b(int64[1] i, bool[1] on) => (bool[1] more, int64[1] seen) {
            more = Less(i, last)
            seen = Neg(i)
        }>
    }""")
    assert_matches(model, {"n": np.array(9), "last": np.array([2])})


def test_a_sequence_in_a_loop_is_not_traced_for_each_length(traces):
    model = model_of("""(int64 n, float[N] x) => (float[?] y) {
        first = SequenceConstruct(x)
        all = Loop(n, "", first) <body = b(int64 i, bool on, seq(float) s) => (bool more, seq(float) t) {
            more = Identity(on)
            last = SequenceAt(s, i)
            next = Sin(last)
            t = SequenceInsert(s, next)
        }>
        y = ConcatFromSequence<axis=0>(all)
    }""")
    assert_matches(model, {"n": np.array(50), "x": randn(4)})
    assert len(traces) <= 4


def test_nested_loops_see_outer_sizes_and_fill_a_sequence(device):
    model = model_of("""(float[N, M] x) => (float[?] y) {
        rows = Shape<end=1>(x)
        n = Squeeze(rows)
        none = SequenceEmpty()
        all = Loop(n, "", none) <body = o(int64 i, bool on, seq(float) s) => (bool more, seq(float) after) {
            more = Identity(on)
            row = Gather(x, i)
            power = Loop(i, "", row) <body = inner(int64 j, bool c, float[?] p) => (bool d, float[?] q) {
                d = Identity(c)
                q = Mul(p, row)
            }>
            wide = Tile(power, rows)
            after = SequenceInsert(s, wide)
        }>
        y = ConcatFromSequence<axis=0>(all)
    }""")
    assert_matches(model, {"x": randn(3, 2)}, {"x": randn(1, 4)}, device=device)


def test_scan_along_other_axes_and_backwards(device):
    model = model_of("""(float[2] start, float[2, T] x) => (float[2] last, float[2, T] sums) {
        last, sums = Scan(start, x) <
            num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1], scan_output_directions=[1],
            body = b(float[2] before, float[2] each) => (float[2] after, float[2] seen) {
                after = Add(before, each)
                seen = Identity(after)
            }
        >
    }""")
    assert_matches(model, {"start": randn(2), "x": randn(2, 5)}, device=device)


def test_constants_beyond_the_host_s_limit_are_left_to_the_device(monkeypatch):
    monkeypatch.setattr(interpreter, "MOST_HOST_BYTES", 1 << 14)
    graph = """(float[N] x) => (float[?] y) {{
        zero = Constant<value_int=0>()
        one = Constant<value_int=1>()
        count = Size(x)
        positions = Range(zero, count, one)
        {}
    }}"""
    assert_matches(model_of(graph.format("at = Cast<to=1>(positions) y = Add(x, at)")), {"x": randn(9000)})
    as_size = cb.onnx.load(
        model_of(graph.format("last = ReduceMax(positions) y = ConstantOfShape(last)")), "cpu"
    )
    assert as_size.run(None, {"x": randn(9)})[0].shape == (8,)
    with pytest.raises(
        cb.Error, match=r"ConstantOfShape 'y': it needs int64\[1\] on the host, where the limit"
    ):
        as_size.run(None, {"x": randn(9000)})
