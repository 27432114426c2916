"""The gradient of every record of the table, eager and compiled, against PyTorch's in float64."""

import itertools

import numpy as np
import pytest

import cobia as cb
from tests.conftest import REAL_GPU, is_in_sample
from tests.ops import oracle
from tests.ops.candidates import on_every_candidate
from tests.ops.layouts import INPUT_LAYOUTS, Placed, plain
from tests.ops.records import Record, among, array, call, extreme
from tests.ops.table import RECORDS, binary, norm, unary
from tests.ops.trial import Trial

ELEMENTWISE = [*unary.RECORDS, *binary.RECORDS, *norm.RECORDS]  # Their gradients run on the forward's kernel.
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
GPU_LAYOUTS = ["permuted", "misaligned-1", "reversed", "broadcast-inner"]


class Backward:
    """A trial's call as a function of the `wanted` operands, and a random cotangent for its first result."""

    def __init__(self, trial, operands=None, wanted=None, layout=plain):
        self.trial, self.operands = trial, operands or trial.operands()
        self.wanted = floating(trial) if wanted is None else wanted
        self.primals = [self.operands[position].tensor for position in self.wanted]
        self.result, self.pullback = cb.vjp(self.function, *self.primals)
        values = np.random.default_rng(0).standard_normal(self.result.shape).astype(self.result.dtype.numpy)
        self.cotangent = Placed(values, trial.device, layout, self.result.spec.order)
        arrays = [placed.values for placed in self.operands]
        self.expected = oracle.expect_gradients(trial.record, trial.sample, arrays, self.cotangent.values)

    def function(self, *primals):
        given = dict(zip(self.wanted, primals, strict=True))
        tensors = [given.get(position, placed.tensor) for position, placed in enumerate(self.operands)]
        results = self.trial.sample.call(self.trial.record.function, tensors)
        return results[0] if isinstance(results, tuple) else results

    def compare(self, gradients):
        for position, gradient in zip(self.wanted, gradients, strict=True):
            with self.trial.named(f"by operand {position}, of {self.wanted}"):
                assert gradient.device == self.trial.device
                self.expected[position].check(gradient)
                assert gradient.spec.is_dense_in(self.operands[position].tensor.spec.order)
        for placed in (*self.operands, self.cotangent):
            placed.assert_unchanged()

    def check(self):
        on_every_candidate(self.trial.device, lambda: self.compare(self.pullback(self.cotangent.tensor)))


def floating(trial):
    dtypes = [array.dtype or trial.dtype for array in trial.sample.arrays]
    return [position for position, dtype in enumerate(dtypes) if dtype.is_floating_point]


def dtypes_of(record, sample, *, all_that_apply):
    """Those in which the call has a gradient."""
    dtypes = [d for d in record.dtypes_of(sample, all_that_apply=all_that_apply) if d.is_floating_point]
    if not dtypes or not record.differentiable:
        return []
    if any(array.fill is extreme for array in sample.arrays):
        dtypes = [cb.float64]  # In less, the result that a rule starts from may overflow.
    is_cast_away = not sample.kwargs.get("dtype", cb.float32).is_floating_point
    has_floats = any((array.dtype or cb.float32).is_floating_point for array in sample.arrays)
    return dtypes if has_floats and not is_cast_away and record.name not in COMPARISONS else []


def cases(on_gpu, *, every_dtype=False):
    """Give a test `trials`: all of a record's on the CPU, and those that `on_gpu` picks, one at a time."""
    params = []
    for record in RECORDS:
        if not dtypes_of(record, record.samples[0], all_that_apply=True):
            continue

        def on_cpu(record=record):
            for sample in record.samples:
                for dtype in dtypes_of(record, sample, all_that_apply=True)[: None if every_dtype else 1]:
                    yield Trial(record, sample, dtype, "cpu")

        params.append(pytest.param(on_cpu, id=f"cpu-{record.name}"))
        for sample in record.samples:
            for dtype in on_gpu(record, sample):

                def one(pick=(record, sample, dtype)):
                    yield Trial(*pick, "cuda")

                params.append(pytest.param(one, id=f"cuda-{record.name}-{dtype}-{sample}"))
    return pytest.mark.parametrize("trials", params)


def first_sample(record, sample):
    return record.dtypes[:1] if sample is record.samples[0] else []


def each_kernel(record, sample):
    if record in ELEMENTWISE:
        return first_sample(record, sample)
    dtypes = dtypes_of(record, sample, all_that_apply=False)
    always = dtypes[:1] if sample is record.samples[0] else []
    return [each for each in dtypes if each in always or is_in_sample(f"{record.name} {sample} {each}", 3)]


def is_windowed(record):
    return record.name.startswith("conv") or "_pool" in record.name


def layouts_dtype(record, sample):
    if not REAL_GPU and is_windowed(record) and not record.name.endswith("pool2d"):
        return []  # The table's tests already lay out each operand of the three directions.
    return [sample.layouts_dtype] if sample.layouts_dtype and record not in ELEMENTWISE else []


@cases(each_kernel, every_dtype=True)
def test_gradients(trials):
    for trial in trials():
        Backward(trial).check()


@cases(lambda record, sample: [])
def test_each_subset_of_gradients(trials):
    """What is saved and computed is settled before a backend is asked, so the CPU speaks for all."""
    for trial in trials():
        positions = floating(trial)
        for count in range(1, len(positions)):
            for wanted in itertools.combinations(positions, count):
                Backward(trial, wanted=wanted).check()


@cases(layouts_dtype)
@pytest.mark.sampled("cuda", 3)
def test_awkward_primals_and_cotangents(trials):
    turns = itertools.cycle(INPUT_LAYOUTS)
    for index, trial in enumerate(trials()):
        # On the CPU the first sample gets every layout, and then they take turns.
        names = GPU_LAYOUTS if trial.device != "cpu" else [next(turns)] if index else INPUT_LAYOUTS
        for name in names:
            layout = INPUT_LAYOUTS[name]
            with trial.named(f"with the cotangent {name}"):
                Backward(trial, layout=layout).check()
            with trial.named(f"with the primals {name}"):
                Backward(trial, [trial.place(at, layout) for at in range(len(trial.values))]).check()


KINK = array(64, fill=among(-2, -1, -0.0, 0, 1, 2))
FROM_ZERO = array(64, fill=among(0, 1, 2))


@pytest.mark.parametrize(
    ("name", "sample"),
    [
        *((name, call(KINK)) for name in ("relu", "abs")),
        *((name, call(KINK, array(64, fill=among(-1, 0, 1)))) for name in ("maximum", "minimum", "div")),
        ("sqrt", call(FROM_ZERO)),
        ("pow", call(FROM_ZERO, array(64, fill=among(0, 0.5, 1, 2)))),
        ("pow", call(KINK, 1)),
        ("pow", call(0, FROM_ZERO)),
    ],
    ids=str,
)
def test_kinks_and_ties(name, sample, device):
    Backward(Trial(Record(name, [sample]), sample, cb.bfloat16, device)).check()


@cases(lambda record, sample: [] if record in unary.RECORDS else first_sample(record, sample))
def test_compiled_forward_and_backward(trials):
    for trial in trials():
        backward = Backward(trial)

        def both(cotangent, *primals, function=backward.function):
            result, pullback = cb.vjp(function, *primals)
            return result, *pullback(cotangent)

        arguments = backward.cotangent.tensor, *backward.primals
        with trial.named(), cb.options(tune=False):
            result, *gradients = compiled = cb.compile(both)(*arguments)
            assert [tensor.spec for tensor in compiled] == [tensor.spec for tensor in both(*arguments)]
            trial.expect(backward.operands)[0].check(result)
        backward.compare(gradients)


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_compiled_forward(record):
    for sample in record.samples:
        dtypes = record.dtypes_of(sample, all_that_apply=True)
        for dtype in dtypes if sample is record.samples[0] else dtypes[:1]:
            trial = Trial(record, sample, dtype, "cpu")
            operands = trial.operands()
            with trial.named():
                results = sample.call(cb.compile(record.function), [placed.tensor for placed in operands])
                results = oracle.as_tuple(results)
                for result, eager, wanted in zip(
                    results, trial.run(operands), trial.expect(operands), strict=True
                ):
                    assert result.spec == eager.spec
                    wanted.check(result)
