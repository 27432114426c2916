"""The tests that every record of the table goes through, on every device and every candidate."""

import re

import numpy as np
import pytest

import cobia as cb
from cobia.core.layout import dense_strides
from tests.conftest import is_in_sample
from tests.ops import oracle
from tests.ops.candidates import on_every_candidate
from tests.ops.layouts import INPUT_LAYOUTS, OUTPUT_LAYOUTS, Placed, poisoned
from tests.ops.records import EVERY_DTYPE
from tests.ops.table import RECORDS
from tests.ops.trial import Trial


def all_trials(record, *, every_dtype=False):
    """Every sample on the CPU."""
    for sample in record.samples:
        for dtype in record.dtypes_of(sample, all_that_apply=True)[: None if every_dtype else 1]:
            yield Trial(record, sample, dtype, "cpu")


def first_trial(record, device):
    return Trial(record, record.samples[0], record.dtypes[0], device)


def cases(gpu_dtypes, *, every_dtype=False, cpu=True):
    """Give a test `trials`: all of a record's on the CPU, and one on a GPU, to spread the compiling."""

    def on_cpu(record):
        return pytest.param(lambda: all_trials(record, every_dtype=every_dtype), id=f"cpu-{record.name}")

    def on_gpu(record, sample, dtype):
        name = f"cuda-{record.name}-{dtype}-{sample}"
        return pytest.param(lambda: [Trial(record, sample, dtype, "cuda")], id=name)

    picks = [(r, sample, dtype) for r in RECORDS for sample in r.samples for dtype in gpu_dtypes(r, sample)]
    params = [on_cpu(record) for record in RECORDS if cpu] + [on_gpu(*pick) for pick in picks]
    return pytest.mark.parametrize("trials", params)


def layouts_dtype(record, sample):
    return [sample.layouts_dtype] if sample.layouts_dtype else []


def value_dtypes(record, sample):
    first, *others = record.dtypes_of(sample, all_that_apply=False)
    has_first = sample is record.samples[0] or is_in_sample(f"{record.name} {sample}", 2)
    return [first] * has_first + [
        each for each in others if is_in_sample(f"{record.name} {sample} {each}", 3)
    ]


value_cases = cases(value_dtypes, every_dtype=True)
layout_cases = cases(layouts_dtype)
every_record = pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)


# These take no array or a collection of them, draw random numbers, or give views or
# shapes that depend on values. Each has tests of its own.
TESTED_APART = {
    *("asarray", "options", "manual_seed", "arange", "rope_tables"),
    *(
        f"{name}{like}"
        for name in ("empty", "zeros", "ones", "full", "rand", "randn")
        for like in ("", "_like")
    ),
    *("cat", "stack", "split", "chunk", "nonzero"),
    *("lstm", "gru", "rnn", "multi_head_attention", "dropout", "get_rng_state", "set_rng_state"),
}


def test_every_public_op_has_a_record():
    functions = {name for name in cb.__all__ if hasattr(vars(cb).get(name), "__wrapped__")}
    assert sorted(record.name for record in RECORDS) == sorted(functions - TESTED_APART)


@value_cases
def test_values(trials):
    for trial in trials():
        with trial.named():
            trial.check(trial.operands())


@pytest.mark.parametrize("layout", INPUT_LAYOUTS)
@layout_cases
@pytest.mark.sampled("cuda", 3)
def test_each_operand_in_an_awkward_layout(trials, layout):
    for trial in trials():
        usual = trial.operands()
        for position in range(len(usual)):
            awkward = trial.place(position, INPUT_LAYOUTS[layout])
            if awkward.tensor.spec != usual[position].tensor.spec:
                with trial.named(f"with operand {position} {layout}"):
                    trial.run(usual)  # Leaves a plan that would be wrong for what follows.
                    trial.check([*usual[:position], awkward, *usual[position + 1 :]])


@cases(layouts_dtype, cpu=False)
@pytest.mark.sampled("cuda", 2)
def test_64_bit_indices_on_small_operands(trials, monkeypatch):
    monkeypatch.setattr("cobia.cuda.plan.kernel.NARROW_LIMIT", 0)
    for trial in trials():
        with trial.named():
            trial.check(trial.operands())
            trial.check([trial.place(0, INPUT_LAYOUTS["reversed"]), *trial.operands()[1:]])


def check_out(trial, layout):
    operands = trial.operands()
    expected, *others = trial.expect(operands)
    if others:
        return
    order = trial.run(operands)[0].spec.order
    blank = poisoned(expected.values.shape, expected.dtype.numpy)

    def check_one():
        out = Placed(blank, trial.device, layout, order, spare=32)
        assert trial.run(operands, out=out.tensor)[0] is out.tensor
        expected.check(out.read())

    on_every_candidate(trial.device, check_one)


@pytest.mark.parametrize("layout", OUTPUT_LAYOUTS)
@layout_cases
@pytest.mark.sampled("cuda", 3)
def test_out(trials, layout):
    for trial in trials():
        with trial.named():
            check_out(trial, OUTPUT_LAYOUTS[layout])


def check_overlap(trial, position, shift):
    operands = trial.operands()
    expected, *others = trial.expect(operands)
    if others or expected.dtype is not operands[position].tensor.dtype:
        return
    shape = expected.values.shape
    strides = dense_strides(shape, trial.run(operands)[0].spec.order)

    def check_one():
        victim = operands[position] = trial.place(position, spare=shift + expected.values.size)
        out = victim.storage.view_as(victim.storage.spec.view(shape, strides), shift)
        expected.check(trial.run(operands, out=out)[0])

    on_every_candidate(trial.device, check_one)


@layout_cases
@pytest.mark.sampled("cuda", 2)
def test_out_overlaps_an_input(trials):
    for trial in trials():
        for position in range(len(trial.values)):
            for shift in (0, 16):
                with trial.named(f"with out {shift} elements into operand {position}"):
                    check_overlap(trial, position, shift)


@every_record
def test_an_unfit_out_is_refused(record, device):
    trial = first_trial(record, device)
    operands = trial.operands()
    expected, *others = trial.expect(operands)
    if others:
        pytest.skip("an op with several results takes no out")
    shape, dtype = expected.values.shape, expected.dtype
    with pytest.raises(ValueError, match="out has shape"):
        trial.run(operands, out=cb.asarray(np.zeros((2, *shape), dtype.numpy), device=device))
    with pytest.raises(ValueError, match="share memory"):
        trial.run(operands, out=cb.asarray(np.zeros((), dtype.numpy), device=device).expand(shape))
    frozen = np.zeros(shape, dtype.numpy)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="read-only" if device == "cpu" else "one device"):
        trial.run(operands, out=frozen)
    with pytest.raises(TypeError, match="out must be an array"):
        trial.run(operands, out=[])


@every_record
def test_numpy_in_gives_numpy_out(record):
    for trial in all_trials(record):
        with trial.named():
            results = trial.sample.call(record.function, trial.values)
            results = oracle.as_tuple(results)
            expected = oracle.expect(record, trial.sample, trial.values, trial.dtype)
            for result, wanted in zip(results, expected, strict=True):
                assert type(result) is np.ndarray
                assert result.flags.writeable
                assert not any(np.shares_memory(result, values) for values in trial.values)
                wanted.check(result)
            if len(results) == 1:
                out = np.zeros_like(results[0])
                assert trial.sample.call(record.function, trial.values, out=out) is out
                expected[0].check(out)


@every_record
def test_bad_input_is_refused_by_name(record, device):
    first = record.samples[0]
    refused = [(Trial(record, sample, record.dtypes[0], device), *rest) for sample, *rest in record.bad]
    for dtype in EVERY_DTYPE:
        if dtype not in record.dtypes:
            refused.append((Trial(record, first, dtype, device), TypeError, dtype.name))
    for trial, error, words in refused:
        with trial.named(), pytest.raises(error, match=f"^{record.name}: .*{re.escape(words)}") as caught:
            trial.run(trial.operands())
        assert isinstance(caught.value, cb.Error)

    trial = first_trial(record, device)
    operands = trial.operands()
    with pytest.raises(TypeError, match=f"^{record.name}: .* must be an array.*, got list"):
        first.call(record.function, [[1.0], *trial.values[1:]])
    trial.expect(operands)[0].check(trial.run(operands)[0])


@pytest.mark.parametrize(
    "record", [r for r in RECORDS if len(r.samples[0].arrays) > 1], ids=lambda record: record.name
)
def test_mixed_devices_are_refused(record):
    on_gpu, on_cpu = (first_trial(record, device) for device in ("cuda", "cpu"))
    with pytest.raises(ValueError, match="on cpu and cuda"):
        on_gpu.run([*on_gpu.operands()[:-1], on_cpu.operands()[-1]])
