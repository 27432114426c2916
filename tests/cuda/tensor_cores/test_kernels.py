"""The kernels on tensor cores, against PyTorch in float64. The emulator runs those on mma."""

from contextlib import suppress

import numpy as np
import pytest

import cobia as cb
from cobia.core.backend import backend_for
from cobia.cuda.ops import tensor_cores
from cobia.cuda.ops.tensor_cores.configs import MMA, WGMMA, Config
from cobia.cuda.plan import commands, kernel
from cobia.cuda.tuning.candidates import Refused
from cobia.driver import nvrtc
from tests.conftest import REAL_GPU
from tests.cuda.tensor_cores.cases import (
    BACK_TO_BACK,
    BY_COLUMNS,
    BY_ROWS,
    EPILOGUES,
    PRODUCTS,
    Unfit,
    conv,
    linear,
    matmul,
    running_on,
    variants,
)
from tests.cuda.tensor_cores.reference import as_torch, check
from tests.cuda.tools import CUDA

CASES = PRODUCTS | EPILOGUES


@pytest.fixture
def hopper():
    if not tensor_cores.has_wgmma(backend_for(CUDA).context):
        pytest.skip("needs Hopper")


@pytest.mark.parametrize("turn, name", list(enumerate(CASES)), ids=list(CASES))
def test_mma(turn, name):
    """The emulator is slow, so there the cases share out the configurations."""
    for each in range(turn, turn + (6 if REAL_GPU else 1)):
        config = variants(MMA[each % 3], each)
        try:
            with running_on(config) as names:
                check(CASES[name], (cb.bfloat16, cb.float16)[each // 2 % 2])
        except Unfit:
            with running_on(config._replace(m=128, n=128, warps=8)) as names:
                check(CASES[name])
        assert len(names) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("turn, tile", list(enumerate(WGMMA)), ids=list(map(str, WGMMA)))
def test_wgmma(hopper, turn, tile):
    ran = 0
    for each, (name, case) in enumerate(CASES.items(), turn):
        config = variants(tile, each)
        with suppress(Unfit), running_on(config, sm_count=2) as names:
            try:
                check(case, (cb.bfloat16, cb.float16)[each // 6 % 2])
            except AssertionError as error:
                error.add_note(f"{name}, by {config}")
                raise
            ran += len(names)
    assert ran > len(CASES) // 2


@pytest.mark.gpu
@pytest.mark.parametrize("tile", WGMMA, ids=str)
@pytest.mark.parametrize("sm_count", [4, None])
def test_blocks_that_take_many_tiles(hopper, tile, sm_count):
    """The pipeline wraps round, the teams take many turns, and the last band of tiles is narrower."""
    case = linear(lambda f, y: f.gelu(y), rows=(2001,), depth=328, columns=4360)
    for turn in range(6):
        with running_on(variants(tile, turn), sm_count) as names:
            check(case)
        assert len(names) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [cb.bfloat16, cb.float16], ids=str)
@pytest.mark.parametrize("name", BACK_TO_BACK)
def test_back_to_back(hopper, name, dtype):
    with running_on() as names:
        check(BACK_TO_BACK[name], dtype)
    assert names == ["back_to_back"]


@pytest.mark.parametrize("config", [MMA[0], pytest.param(WGMMA[2], marks=pytest.mark.gpu)], ids=str)
def test_64_bit_indices(config, monkeypatch):
    monkeypatch.setattr(kernel, "NARROW_LIMIT", 0)
    with running_on(config._replace(splits=2)):
        check(PRODUCTS["conv2d"])


@pytest.mark.parametrize("config", [MMA[2], pytest.param(WGMMA[2], marks=pytest.mark.gpu)], ids=str)
def test_a_result_by_columns_and_a_nan_that_stays_in_its_row(config):
    a, b = matmul(BY_ROWS, BY_COLUMNS).tensors(cb.float16)
    a[135, 199] = float("nan")
    out = cb.zeros(72, 136, dtype=cb.float16, device="cuda").T
    with running_on(config) as names:
        cb.matmul(a, b, out=out)
    assert len(names) == 1
    np.testing.assert_allclose(as_torch(out), as_torch(a) @ as_torch(b), atol=4e-3)
    assert np.isnan(out.numpy()).any(1).tolist() == [False] * 135 + [True]


@pytest.mark.emulator
@pytest.mark.parametrize(
    "case, config",
    [
        (EPILOGUES["derivative and bias gradient"], Config(128, 192, 4, 2, cluster_m=2)),
        (EPILOGUES["gate, and its input"], Config(192, 128, 12, 1)),
        (PRODUCTS["conv3d"], Config(128, 112, 8, 1, cluster_n=2)),
        (BACK_TO_BACK["tails"], None),
    ],
)
def test_hoppers_kernels_compile(case, config, monkeypatch):
    class Compiled(BaseException):
        pass

    def load(context, source):
        if source.entry not in ("gemm_wgmma", "back_to_back"):
            return usual(context, source)
        assert nvrtc.compile_source(source, "sm_90a")
        raise Compiled

    usual = commands.load_kernel
    monkeypatch.setattr(commands, "load_kernel", load)
    monkeypatch.setattr(tensor_cores, "has_wgmma", lambda context: True)
    with running_on(config), pytest.raises(Compiled):
        case.compiled()(*case.tensors(cb.bfloat16))


@pytest.mark.parametrize(
    "case, reason",
    [
        (matmul(BY_ROWS, BY_ROWS, depth=201), "aligned runs of 16 bytes"),
        (conv((3, 16, 21, 19), (3, 3)), "fewer than 32 channels"),
        (conv((3, 64, 21, 19), (1, 1), True, stride=2), "no tap reaches some of the pixels"),
    ],
)
def test_a_refusal_gives_its_reason(case, reason):
    with running_on(MMA[0]), pytest.raises(Refused, match=reason):
        case.function(cb, *case.tensors(cb.bfloat16))
