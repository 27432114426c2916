"""Matrix products."""

import numpy as np

import cobia as cb
from tests.ops.records import FLOATS, NUMBERS, Record, among, array, bias, call, transposed


def with_addend(name, *batch):
    a, b = array(*batch, 8, 24), array(*batch, 24, 16)
    large = [array(*each.shape, fill=among(200, 300)) for each in (a, b)]
    samples = [
        call(bias(16), a, b),
        call(bias(*batch, 8, 16), a, transposed(*batch, 24, 16), beta=2, alpha=3).also_in(
            cb.bfloat16, cb.int32
        ),
        call(array(8, 1, fill=among(np.nan)), a, b, beta=0).only_in(*FLOATS),
        call(array(), *large, beta=0, alpha=2**-10).only_in(cb.float16),  # The product alone would overflow.
        call(bias(16), array(*batch, 8, 0), array(*batch, 0, 16)),
    ]
    bad = [
        (call(array(3), a, b), ValueError, "does not broadcast to the product's"),
        (call(array(16), array(24), b), ValueError, "matrices, got shapes (24,) and"),
        (call(array(16), a, a), ValueError, "does not broadcast"),
        (call(array(16, dtype=cb.float64), a, b), TypeError, "input is float64"),
        (call(array(16), a, b, beta=None), TypeError, "beta must be a number"),
    ]
    return Record(name, samples, bad, NUMBERS, sums=True, in_steps=True)


RECORDS = [
    Record(
        "matmul",
        [
            call(array(24, 40), array(40, 32)).in_every_layout(cb.float16),
            call(array(67, 35), array(35, 70)).also_in(cb.bfloat16),
            call(transposed(33, 17), array(17, 19)).also_in(cb.float16),
            call(array(24, 32), transposed(32, 40)).also_in(cb.bfloat16),
            call(transposed(24, 32), transposed(32, 40)),
            call(array(2, 2056), array(2056, 8)).also_in(cb.float16, cb.bfloat16),
            # Partial sums that float16 cannot hold, and a total that it can.
            call(array(8, 4096, fill=among(1)), array(4096, 8, fill=among(1, 2))).only_in(cb.float16),
            call(array(5, 1), array(1, 7)),
            call(array(1, 1), array(1, 1)),
            # Batches.
            call(array(3, 5, 7), array(3, 7, 6)).in_every_layout().also_in(cb.int32),
            call(array(2, 3, 8, 16, order=(0, 2, 1, 3)), transposed(2, 3, 16, 8)).also_in(cb.bfloat16),
            call(array(2, 3, 5, 8), array(8, 16)).also_in(cb.float16),
            call(array(5, 8), array(3, 8, 4)),
            call(array(2, 1, 3, 4, 5), array(4, 1, 5, 2)),
            # Vectors.
            call(array(37), array(37)).also_in(cb.float16),
            call(array(16), array(16, 24)),
            call(array(24, 16), array(16)).also_in(cb.bfloat16),
            call(array(7), array(2, 3, 7, 5)),
            call(array(2, 3, 5, 7), array(7)),
            # Empty.
            call(array(3, 0), array(0, 2)).also_in(cb.float16),
            call(array(0), array(0)),
            call(array(0, 3), array(3, 2)),
            call(array(0, 2, 3), array(3, 2)),
        ],
        [
            (call(array(2, 3), array(4, 2)), ValueError, "cannot multiply (2, 3) by (4, 2)"),
            (call(array(3), array(4)), ValueError, "3 is not 4"),
            (call(array(), array(3)), ValueError, "at least one dimension"),
            (call(array(2, 3, 4), array(5, 4, 3)), ValueError, "do not broadcast"),
            (call(array(2, 3), array(3, 2, dtype=cb.float64)), TypeError, "other is float64"),
            (call(array(2, 3), 2.0), TypeError, "other must be an array, got float"),
            (call(array(2, 2), array(2, 2), out=array(2, 2, dtype=cb.float16)), TypeError, "out is float16"),
        ],
        NUMBERS,
        sums=True,
        broadcasts=True,
    ),
    Record(
        "linear",
        [
            call(array(8, 32), array(24, 32), bias(24)).in_every_layout(cb.bfloat16),
            call(array(5, 19), array(13, 19), bias(13)).also_in(cb.float16),
            call(array(2, 3, 16), array(8, 16), bias(8)).also_in(cb.float16),
            call(array(3, 2, 16, order=(1, 0, 2)), array(8, 16), bias(8)),
            call(array(1, 64), array(100, 64)).also_in(*FLOATS),
            call(array(3, 1048), array(13, 1048), bias(13)).also_in(cb.bfloat16),
            call(array(1, 1, 8200), array(5, 8200)).only_in(cb.float16),
            call(array(16), array(8, 16), bias(8)),
            call(array(8, 16), array(1, 16), bias(1)),
            call(array(4, 16), array(16)),
            call(array(2, 4, 16), array(16), bias()),
            call(array(8, 16), array(8, 16), bias(8, 8)),
            call(array(8, 16), array(8, 16), bias(8, 1)),
            call(array(8, 16), array(8, 16), bias()),
            call(array(3, 0), array(4, 0), bias(4)),
            call(array(0, 5), array(4, 5), bias(4)),
        ],
        [
            (call(array(2, 3), array(4, 5)), ValueError, "does not end in the in_features"),
            (call(array(), array(4, 1)), ValueError, "does not end in the in_features"),
            (call(array(2, 3), array(2, 4, 3)), ValueError, "weight must have shape"),
            (call(array(2, 3), array(4, 3), array(3)), ValueError, "bias of shape (3,)"),
            (call(array(2, 3), array(4, 3), array(5, 2, 4)), ValueError, "bias of shape (5, 2, 4)"),
            (call(array(2, 3), array(4, 3), array(4, dtype=cb.float16)), TypeError, "bias is float16"),
        ],
        NUMBERS,
        sums=True,
    ),
    Record(
        "bmm",
        [call(array(3, 5, 7), array(3, 7, 6)), call(array(0, 2, 3), array(0, 3, 2))],
        [(call(array(3, 5, 7), array(1, 7, 6)), ValueError, "batches of as many matrices")],
        NUMBERS,
        sums=True,
    ),
    with_addend("addmm"),
    with_addend("baddbmm", 2),
    Record(
        "einsum",
        [
            call("bqhd,bkhd->bhqk", array(2, 5, 3, 8), array(2, 4, 3, 8)),
            call("bhqk, bkhd -> bqhd", array(2, 3, 5, 4), array(2, 4, 3, 8)),
            call("...ij,...jk", array(2, 1, 3, 4), array(5, 4, 2)),
            call("i,j->ji", array(5), array(4)),
            call("ij,ij->", array(3, 1), transposed(3, 4)).only_in(*FLOATS),
            call("bA", array(3, 4)),
            call("i...i->...i", array(3, 2, 3)),
            call("ii", array(4, 4)).only_in(cb.float32, cb.int64),
            call("...a,b->", array(2, 3), array(4)).only_in(cb.float32, cb.int64),
            call("ab,cd,bc,d->a", array(2, 30), array(4, 5), array(30, 4), array(5)).only_in(
                cb.float32, cb.int64
            ),
            call(",i->i", array(), array(3)),
            call("ij,jk", array(2, 0), array(0, 3)),
        ],
        [
            (call("ij,jk", array(2, 3), array(4, 2)), ValueError, "the sizes of j do not match: 3 and 4"),
            (call("ii", array(1, 3)), ValueError, "the sizes of i do not match"),
            (call("ij,jk", array(2, 3)), ValueError, "the equation has 2 operands, but 1 were given"),
            (call("ijk", array(2, 3)), ValueError, "do not fit an operand of 2 dimensions"),
            (call("ij->ii", array(2, 3)), ValueError, "must be an operand's, once"),
            (call("ij->k", array(2, 3)), ValueError, "must be an operand's, once"),
            (call("i1", array(2, 3)), ValueError, "letters and at most one ellipsis"),
            (call("i,i", array(2), array(2, dtype=cb.float64)), TypeError, "operand 1 is float64"),
            (call(3, array(2)), TypeError, "equation must be a string"),
            (call("i" + ",i" * 64, *[array(2)] * 65), ValueError, "from 1 to 64 operands"),
        ],
        NUMBERS,
        sums=True,
        in_steps=True,
    ),
]
