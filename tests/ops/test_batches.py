"""The hard cases that any op can meet, on a batch of every op: its result and all its gradients."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier
from unittest import mock

import numpy as np
import pytest

import cobia as cb
from cobia.core import dispatch
from cobia.core.backend import backend_for
from cobia.core.device import as_device
from cobia.driver.context import get_context
from cobia.driver.memory import memory_info
from tests.conftest import REAL_GPU
from tests.ops.batches import DISTINCT, NAMES, batch_of
from tests.ops.layouts import INPUT_LAYOUTS
from tests.ops.oracle import Expected

GRID_LIMIT = 65535
# The streaming layers are made for a number of streams, which must be positive, and hold state.
STATELESS = [name for name in NAMES if not name.startswith("streaming")]
# One op of each family that test_large.py, test_indexing.py and test_layer_norm.py leave out.
LARGE = [
    *("scaled_dot_product_attention", "layer_norm", "batch_norm", "group_norm", "local_response_norm"),
    *("grid_sample", "cross_entropy", "ctc_loss", "rnn", "cumsum", "topk", "argmax", "var"),
    *("conv_transpose1d", "pad", "cat", "rope", "interpolate", "sort", "scatter_add"),
]


def on_each_device(names):
    pairs = [("cpu", name) for name in names] + [("cuda", name) for name in names if name in DISTINCT]
    return pytest.mark.parametrize(("device", "name"), pairs)


def assert_agree(found, wanted, what):
    """Other kernels may have served the two, and a call may be several ops, which each round."""
    values = wanted.numpy()
    if wanted.dtype.is_floating_point:
        values = values.astype(np.float64)
    size = np.abs(values[np.isfinite(values)], dtype=np.float64).max(initial=0)
    try:
        Expected(values, wanted.dtype, terms=8 * size, bias=4 * size).check(found)
    except AssertionError as error:
        error.add_note("in the result" if what is None else f"in the gradient by operand {what}")
        raise


@on_each_device(STATELESS)
def test_an_empty_batch(device, name):
    batch = batch_of(name)
    usual = batch.both_ways(batch.place("cpu"))
    for key, found in batch.both_ways(batch.repeated(0).place(device)).items():
        assert found.dtype is usual[key].dtype
        if batch.is_batched(key):
            assert found.shape == (0, *usual[key].shape[1:])
        else:
            assert found.shape == usual[key].shape
            assert not found.numpy().any(), f"the gradient by operand {key} is not zero"


@pytest.mark.parametrize("poison", [np.nan, -np.inf])
@on_each_device([name for name in NAMES if name != "multinomial"])  # Which refuses such weights.
@pytest.mark.sampled("cuda", 2)
def test_one_entry_that_is_not_finite_spoils_no_other(device, name, poison):
    """As it would if a kernel hid the rest of a tile by multiplying it by zero."""

    def spoil(values):
        values = values.copy()
        if values.dtype.kind == "f":
            values[-1] = poison
        return values

    def cotangent(result):
        return cb.asarray(
            spoil(np.cos(np.arange(result.numel(), dtype=np.float32)).reshape(result.shape)), None, device
        )

    batch = batch_of(name)
    clean, spoiled = (
        batch.both_ways(each.place(device), cotangent) for each in (batch, batch.changed(spoil))
    )
    for key in filter(batch.is_batched, clean):
        kept = spoiled[key].numpy()[:-1]
        assert_agree(kept, cb.asarray(clean[key].numpy()[:-1]), key)
        if name not in ("pow", "sqrt", "rsqrt", "log", "causal_mask"):  # Their own samples give such values.
            assert np.isfinite(kept).all()


def layouts_for(device, name):
    """The table's tests lay out some samples on a GPU, and none of the ops that have no record."""
    if device == "cpu":
        return ["misaligned-1", "reversed", "permuted", "stepped"]
    if REAL_GPU:
        is_windowed = name.startswith("conv") or "pool" in name
        return ["misaligned-1", "reversed"] * (name in DISTINCT and not is_windowed)
    quick = ("lstm", "cat", "pad", "rope", "gather", "scatter", "embedding", "cross_entropy", "var")
    return ["misaligned-1"] * (name in quick)


@pytest.mark.parametrize(
    ("device", "name", "layout"),
    [
        (device, name, each)
        for device in ("cpu", "cuda")
        for name in NAMES
        for each in layouts_for(device, name)
    ],
)
def test_all_operands_in_an_awkward_layout(device, name, layout):
    batch = batch_of(name)
    wanted = batch.both_ways(batch.place("cpu"))

    def cotangent(_):
        """The same for both: the cosine of a large result would magnify a difference in its last bit."""
        return cb.cos(wanted[None]).to(device)

    for key, found in batch.both_ways(batch.place(device, INPUT_LAYOUTS[layout]), cotangent).items():
        assert_agree(found, wanted[key], key)


@on_each_device(NAMES)
@pytest.mark.sampled("cuda", 2)
def test_new_threads_agree_with_a_serial_run(device, name):
    batch, start = batch_of(name), Barrier(3, timeout=60)
    operands = [each.place(device) for each in (batch, batch, batch.changed(lambda values: values[::-1]))]

    def work(own):
        start.wait()
        with cb.cuda.Stream() if device == "cuda" else cb.options():
            return [batch.both_ways(own) for _ in range(2)][-1]

    dispatch.clear_plans()
    with ThreadPoolExecutor(len(operands)) as pool:
        for own, results in zip(operands, pool.map(work, operands), strict=True):
            for key, wanted in batch.both_ways(own).items():
                assert_agree(results[key], wanted, key)


# Counts at which a grid, or an offset of 32 bits, gives out.


def copies_for(batch, limit):
    """Enough to pass `limit` with the batch or, if it is 2^31, with the elements of the largest array."""
    result = batch.function(*batch.place("cpu"))
    sizes = [result.numel(), *(batch.values[position].size for position in batch.batched)]
    return limit // (len(result) if limit == GRID_LIMIT else max(sizes)) + 2


def room_for(piece, copies):
    """An empty batch of so many pieces, in their order in memory."""
    order, shape = piece.spec.order, (copies * len(piece), *piece.shape[1:])
    whole = cb.empty([shape[dim] for dim in order], dtype=piece.dtype, device=piece.device)
    return whole.permute(np.argsort(order).tolist())


def stacked(body, tail, copies):
    """So many of `body`, of which the last is `tail`."""
    whole = room_for(tail, copies)
    pieces = whole.reshape(copies, *tail.shape)
    assert pieces.buffer is whole.buffer
    pieces[:-1], pieces[-1] = body, tail
    return whole


def check_copies(batch, copies, device):
    """The last copy differs from the rest. It alone has a cotangent, so that no shared gradient overflows."""
    body, tail = (each.place(device) for each in (batch, batch.changed(lambda values: values[::-1])))
    of_body, of_tail = batch.both_ways(body, cb.zeros_like), batch.both_ways(tail)
    operands = [
        stacked(body[at], each, copies) if at in batch.batched else each for at, each in enumerate(tail)
    ]
    whole = batch.both_ways(operands, lambda _: stacked(0, cb.cos(of_tail[None]), copies))
    for key, found in whole.items():
        if not batch.is_batched(key):
            assert_agree(found, of_tail[key], key)
            continue
        pieces = found.reshape(copies, *of_tail[key].shape)
        assert_agree(pieces[-1], of_tail[key], key)
        for extreme in (cb.amin, cb.amax):
            assert_agree(extreme(pieces[:-1], 0), of_body[key], key)


@pytest.mark.parametrize("name", NAMES)
def test_a_batch_equals_its_pieces_on_the_cpu(name):
    check_copies(batch_of(name), 3, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("name", DISTINCT)
def test_a_batch_beyond_the_grid_limit_equals_its_pieces(name):
    batch = batch_of(name)
    try:
        check_copies(batch, copies_for(batch, GRID_LIMIT), "cuda")
    finally:
        cb.cuda.empty_cache()  # The other workers share the card.


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
def test_over_2_to_the_31_elements_equal_their_pieces(name, gigabytes):
    if memory_info(get_context(0))[0] < 45 << 30:
        pytest.skip("needs 45 GiB of free device memory")
    batch = batch_of(name, cb.float16)
    if name in ("rnn", "rope", "batch_norm", "cross_entropy"):  # Their gradients would crowd the card.
        batch = replace(batch, differentiable=False)
    check_copies(batch, copies_for(batch, 2**31), "cuda")


# Plans alone, with nothing compiled or run, so that the emulator can afford any size.


@pytest.fixture
def plan_all(monkeypatch):
    """Builds every candidate for each op of a batch, and gives the sources of their kernels."""
    backend, sources = backend_for(as_device("cuda")), set()

    def explain(problem):
        with mock.patch("cobia.cuda.tuning.tuner.Executor"):
            plans = list(backend.plans(problem))
        assert plans, f"no candidate takes {problem}"
        sources.update(call.source for plan in plans for call, _ in plan.commands if hasattr(call, "source"))
        return []

    def plan(batch, copies):
        def run(*operands):
            many = [room_for(x, copies) if at in batch.batched else x for at, x in enumerate(operands)]
            batch.both_ways(many)

        operands = batch.place("cuda")
        sources.clear()
        cb.explain(run, *operands)
        return set(sources)

    monkeypatch.setattr(backend, "explain", explain)
    monkeypatch.setattr("cobia.cuda.tuning.tuner.try_out", lambda *args, **kwargs: None)
    monkeypatch.setattr(backend.context, "total_memory", 1 << 50)
    return plan


@pytest.mark.emulator
@pytest.mark.parametrize("name", DISTINCT)
def test_no_candidate_asks_for_too_large_a_grid(name, plan_all):
    batch = batch_of(name)
    assert plan_all(batch, copies_for(batch, GRID_LIMIT))
    for limit in (2**31, 2**34):
        assert any("using Index = long long" in text for text in plan_all(batch, copies_for(batch, limit)))


@pytest.mark.emulator
@pytest.mark.parametrize("name", DISTINCT)
def test_a_new_batch_compiles_nothing(name, plan_all):
    """Kernels may tell apart what divides a count, and its power of two."""
    batch = batch_of(name)
    known = set().union(*(plan_all(batch, copies) for copies in (1025, 1026, 1028, 1032, 1040)))
    for copies in (1027, 1030, 1036):
        new = plan_all(batch, copies) - known
        assert not new, new.pop()


@pytest.mark.emulator
@pytest.mark.parametrize("name", DISTINCT)
def test_with_no_room_for_a_workspace_there_is_still_a_plan(name, plan_all):
    with cb.options(workspace_limit=0):
        assert plan_all(batch_of(name), 1000)
