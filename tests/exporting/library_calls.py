"""A program of one call to cuDNN and one to cuBLASLt, written by hand, since neither runs on the emulator."""

import numpy as np

import cobia as cb
from cobia.core.plan import NULL, WORKSPACE, Pointer
from cobia.cuda.libraries.cublaslt.gemm import Product
from cobia.cuda.ops.conv.graphs import graph_of
from cobia.cuda.tuning.errata import facts_of
from cobia.cudnn.graph import description_of
from cobia.exporting import container
from cobia.exporting.manifest import Block, Cublaslt, Cudnn, Entry, Manifest, Port, Step, Versions
from tests.cuda.tools import conv, problem_of, rows
from tests.exporting.tools import randn

X, FILTERS, MATRIX, BIAS = randn(2, 4, 3, 3), randn(4, 4, 3, 3), randn(36, 8), randn(8)
ROOM = 1024  # Enough for the stand-in's engines.


def expected():
    return cb.conv2d(X, FILTERS, padding=1).reshape(2, 36) @ MATRIX + BIAS


def write(path, *, engine, cudnn, cublaslt, workspace=ROOM):
    def spec(*shape):
        return rows(*shape, dtype=cb.float32)

    problem = problem_of(conv(), spec(*X.shape), spec(*FILTERS.shape))
    product = Product.of(spec(1, 2, 36), spec(1, 36, 8), spec(1, 2, 8), bias=spec(8))
    calls = (
        Cudnn(description_of(graph_of(problem)), engine, ((17, 1),), workspace, facts_of(problem), None),
        Cublaslt(product, bytes(64), 0),
    )
    x, y, filters, matrix, bias = map(Pointer, range(5))
    between, scratch = Pointer(WORKSPACE, workspace), Pointer(WORKSPACE)
    commands = (
        Step(0, (x, filters, between, scratch)),
        Step(1, (*product.arguments(between, matrix, y, bias, None), Pointer(NULL))),
    )
    ports = (Port("x", cb.float32, X.shape),), (Port("y", cb.float32, (2, 8)),)
    arrays = {
        f"block.{at}": each.reshape(-1).view(np.uint8) for at, each in enumerate([FILTERS, MATRIX, BIAS])
    }
    manifest = Manifest(
        Versions(cb.__version__, "sm_90a", 4, cudnn, cublaslt),
        {},
        workspace + X.nbytes,
        tuple(Block("constant", array.nbytes, name) for name, array in arrays.items()),
        (),
        calls,
        (Entry("main", *ports, commands, (), (1,), ("x",), {}, 0),),
    )
    container.write(path, manifest, arrays)
