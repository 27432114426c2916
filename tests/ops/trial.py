"""One sample of one op, in one dtype on one device: what each generic test starts from."""

import zlib
from contextlib import contextmanager

import numpy as np

from tests.ops import oracle
from tests.ops.candidates import on_every_candidate
from tests.ops.layouts import Placed, plain


def draw(sample, dtype):
    """Values for the sample's arrays: the same on every run."""
    rng = np.random.default_rng(zlib.crc32(repr(sample.arrays).encode()))
    dtypes = [array.dtype or dtype for array in sample.arrays]
    return [
        np.asarray(array.fill(rng, array.shape, own)).astype(own.numpy)
        for array, own in zip(sample.arrays, dtypes, strict=True)
    ]


class Trial:
    def __init__(self, record, sample, dtype, device):
        self.record, self.sample, self.dtype, self.device = record, sample, dtype, device
        self.values = draw(sample, dtype)

    def place(self, position, layout=plain, spare=0):
        array, values = self.sample.arrays[position], self.values[position]
        placed = Placed(values, self.device, layout, array.order, spare)
        is_spoiled = array.is_exact and not np.array_equal(placed.values, values)
        return self.place(position, plain, spare) if is_spoiled else placed

    def operands(self):
        return [self.place(position) for position in range(len(self.values))]

    def run(self, operands, **more):
        """The results, always as a tuple."""
        results = self.sample.call(self.record.function, [placed.tensor for placed in operands], **more)
        return oracle.as_tuple(results)

    def expect(self, operands):
        return oracle.expect(self.record, self.sample, [placed.values for placed in operands], self.dtype)

    def check(self, operands):
        """Every candidate gives the reference's results, and leaves the operands alone."""
        expected = self.expect(operands)

        def check_one():
            for result, wanted in zip(self.run(operands), expected, strict=True):
                assert result.device == self.device
                wanted.check(result)
            for placed in operands:
                placed.assert_unchanged()

        on_every_candidate(self.device, check_one)

    @contextmanager
    def named(self, detail=""):
        """Say which call it was, if the block fails."""
        try:
            yield
        except Exception as error:
            error.add_note(f"in {self.record.name}({self.sample}) as {self.dtype} on {self.device} {detail}")
            raise
