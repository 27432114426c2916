"""A call of every op on a batch of independent entries, so that any count of them has a known answer.

The calls come from the table: the first sample whose result repeats when some of its operands do. Ops that
have no such sample, or no record, are written out below.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import cobia as cb
from tests.ops.layouts import Placed, plain
from tests.ops.records import among, array, call, nhwc
from tests.ops.table import RECORDS, binary, unary
from tests.ops.trial import draw


@dataclass(frozen=True)
class Batch:
    function: Callable  # From the operands to one result, whose first dimension is the batch.
    values: list[np.ndarray]
    orders: list[tuple[int, ...] | None]
    batched: tuple[int, ...]  # The positions of the operands that have the batch as their first dimension.
    differentiable: bool

    @property
    def floating(self):
        kinds = (cb.asarray(values).dtype for values in self.values)
        return [position for position, dtype in enumerate(kinds) if dtype.is_floating_point]

    def changed(self, change):
        """With `change` applied to the values of each batched operand."""
        values = [change(each) if at in self.batched else each for at, each in enumerate(self.values)]
        return replace(self, values=values)

    def repeated(self, copies):
        return self.changed(lambda values: repeat(values, copies))

    def place(self, device, layout=plain):
        pairs = zip(self.values, self.orders, strict=True)
        return [Placed(values, device, layout, order).tensor for values, order in pairs]

    def both_ways(self, operands, cotangent=cb.cos):
        """The result under the key None, and each gradient by position. `cotangent` takes the result."""
        if not self.differentiable:
            return {None: self.function(*operands)}

        def of_primals(*primals):
            given = dict(zip(self.floating, primals, strict=True))
            return self.function(*(given.get(at, operand) for at, operand in enumerate(operands)))

        result, pullback = cb.vjp(of_primals, *(operands[position] for position in self.floating))
        return {None: result, **dict(zip(self.floating, pullback(cotangent(result)), strict=True))}

    def is_batched(self, key):
        return key is None or key in self.batched


def repeat(values, copies):
    return np.tile(values, (copies, *[1] * (values.ndim - 1)))


def _recurrent(function, gates):
    def run(x, lengths, *weights):
        names = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
        return function(x, dict(zip(names, weights, strict=True)), lengths=lengths, batch_first=True)[0]

    small = among(-0.25, 0, 0.125, 0.25)
    weights = [array(8 * gates, *shape, fill=small) for shape in [(8,), (8,), (), ()]]
    return run, call(array(3, 4, 8), array(3, fill=among(2, 3, 4), dtype=cb.int64), *weights)


def _heads(x, hidden, inner, outer):
    weights = {"in_proj_weight": inner * 0.25, "out_proj.weight": outer}
    return cb.multi_head_attention(x, x, x, weights, 2, key_padding_mask=hidden, batch_first=True)


def _ctc(x, targets, input_lengths, target_lengths):
    log_probs = cb.log_softmax(x, 2).transpose(0, 1)
    return cb.ctc_loss(log_probs, targets, input_lengths, target_lengths, reduction="none")


def _stream(kind):
    def run(x, weight):
        layer = kind(weight, stride=2, batch=len(x), chunk=4, padding_mode="replicate")
        return cb.cat([layer(x[..., :4]), layer(x[..., 4:])], 2)

    return run, call(array(2, 8, 6), array(8, 8, 4))


def _ring(query, key, value):
    sizes = {"batch": len(query), "chunk": 2, "dtype": query.dtype, "device": query.device}
    return cb.streaming.RingCache(3, 2, 16, **sizes).attend(query, key, value)


def _integers(*shape, of):
    return array(*shape, fill=among(*of), dtype=cb.int64)


WRITTEN_OUT = {
    "affine_grid": (lambda theta: cb.affine_grid(theta, (len(theta), 1, 4, 6)), call(array(2, 2, 3))),
    "conv_backward_data": (
        lambda dy, w: cb.conv_backward_data(dy, w, (len(dy), 16, 6, 5), 2, 1),
        call(nhwc(2, 8, 3, 3), nhwc(8, 16, 3, 3)),
    ),
    "ctc_loss": (
        _ctc,
        call(
            array(3, 11, 8), _integers(3, 4, of=range(1, 8)), *(_integers(3, of=(n, n + 1)) for n in (9, 2))
        ),
    ),
    "index_put": (
        lambda x, index, values: cb.index_put(
            x, (cb.arange(len(x), device=x.device)[:, None], index), values, True
        ),
        call(array(2, 5, 8), _integers(2, 40, of=range(5)), array(2, 40, 8)),
    ),
    "cat": (lambda *parts: cb.cat(parts, 1), call(array(2, 3, 8), array(2, 5, 8))),
    "stack": (lambda *parts: cb.stack(parts, 2), call(array(2, 3, 8), array(2, 3, 8))),
    "lstm": _recurrent(cb.lstm, 4),
    "gru": _recurrent(cb.gru, 3),
    "rnn": _recurrent(cb.rnn, 1),
    "multi_head_attention": (
        _heads,
        call(array(2, 5, 32), array(2, 5, fill=among(0, 0, 1), dtype=cb.bool), array(96, 32), array(32, 32)),
    ),
    "streaming.Conv1d": _stream(cb.streaming.Conv1d),
    "streaming.ConvTranspose1d": _stream(cb.streaming.ConvTranspose1d),
    "streaming.RingCache": (_ring, call(*[array(2, 2, 3, 16)] * 3)),
}
# These add the batch up. They are what the gradients of a convolution's shared operands run.
_SUMS = ("conv_backward_filter", "conv_backward_bias")
_RECORDS = {record.name: record for record in RECORDS if record.name not in _SUMS}

NAMES = list(_RECORDS | WRITTEN_OUT)
# One name for each way through the kernels: most elementwise ops differ only in a formula.
_ALIKE = {record.name for record in (*unary.RECORDS, *binary.RECORDS)} - {"add", "where", "relu"}
DISTINCT = [name for name in NAMES if name not in _ALIKE]


@functools.cache
def batch_of(name, dtype=None):
    if name in WRITTEN_OUT:
        choices, dtype = [WRITTEN_OUT[name]], dtype or cb.float32
        differentiable = not name.startswith("streaming")
    else:
        record = _RECORDS[name]
        dtype, differentiable = dtype or record.dtypes[0], record.differentiable
        samples = [
            sample for sample in record.samples if dtype in record.dtypes_of(sample, all_that_apply=True)
        ]
        choices = [(functools.partial(_first_result, record, sample), sample) for sample in samples]
    for function, sample in choices:
        values = draw(sample, dtype)
        result = function(*map(cb.asarray, values))
        if not result.ndim or len(result) < 2 or not result.numel():
            continue
        alike = [at for at, each in enumerate(values) if each.shape[:1] == result.shape[:1]]
        orders, has_gradient = [each.order for each in sample.arrays], result.dtype.is_floating_point
        for count in range(len(alike), 0, -1):
            for batched in itertools.combinations(alike, count):
                batch = Batch(function, values, orders, batched, differentiable and has_gradient)
                if _repeats(batch, result.numpy()):
                    return batch
    raise LookupError(f"no sample of {name} has a batch as its first dimension: add one, or write one out")


def _first_result(record, sample, *operands):
    results = sample.call(record.function, operands)
    return results[0] if isinstance(results, tuple) else results


def _repeats(batch, result):
    try:
        twice = batch.function(*batch.repeated(2).place("cpu")).numpy().astype(np.float64)
        backwards = batch.function(*batch.changed(lambda values: values[::-1]).place("cpu")).numpy()
    except cb.Error:
        return False
    pairs = [(twice, repeat(result, 2)), (backwards, result[::-1])]
    return all(a.shape == b.shape and np.allclose(a, b, 1e-2, 1e-2, equal_nan=True) for a, b in pairs)
