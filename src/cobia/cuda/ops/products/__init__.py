"""Matrix products: cuBLASLt's algorithms, and our own kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

from cobia.core import dispatch
from cobia.core.backend import Problem
from cobia.core.errors import ArgumentError
from cobia.core.layout import MAX_ALIGN, Spec, collapse
from cobia.core.plan import NULL, WORKSPACE, Command, Plan, Pointer
from cobia.core.tensor import Tensor
from cobia.cuda import libraries
from cobia.cuda.ops.products import gemv
from cobia.cuda.ops.products.operands import operands_of
from cobia.cuda.ops.products.skinny import SKINNY_WINS, skinny
from cobia.cuda.ops.program import bind_epilogue, epilogue_operands
from cobia.cuda.ops.tensor_cores import has_wgmma, tensor_cores
from cobia.cuda.plan.composite import composite, finish, is_packed, packed, unfused, write_by_way_of
from cobia.cuda.plan.kernel import ceil_div, kernel_plan
from cobia.cuda.plan.params import named
from cobia.cuda.tuning import errata
from cobia.cuda.tuning.candidates import EXCLUDED, Candidate, Provider, Refused, Task, providers
from cobia.ops import fused
from cobia.ops.compound import column_dim, is_skinny
from cobia.ops.movement import pad
from cobia.ops.products import Matmul

if TYPE_CHECKING:
    from cobia.cuda.libraries.cublaslt.gemm import Algorithm, Product

TILE = 64  # As in gemm.cuh.
SMALL_PRODUCT = 1 << 24  # Multiplications, up to which launches cost more than the lack of tensor cores.
_WORKSPACE = 32 << 20  # What NVIDIA advises for Hopper.
_MOST_ALGORITHMS = 64
_MOST_GEMV_ROWS = 32  # Without tensor cores. It takes them eight at a time.
_LONG_SUM = 16  # Times the columns, beyond which the skinny kernel has too few blocks.
_WORTH_ALIGNMENT = 1 << 24  # Multiplications.
_WORTH_PADDING = 32  # The least of a product's sizes, below which the copies cost more than they save.


@providers.register
def _(op: Matmul, problem: Problem) -> Sequence[Provider]:
    if not problem.inputs[0].dtype.is_floating_point or not problem.inputs[0].numel:
        return [tiled]
    a, b, *_, out = _matrices(problem)
    rows, has_tensor_cores = a.shape[-2], problem.allows_tensor_cores
    # On rows that are not aligned, cuBLASLt falls back on kernels that are several times slower.
    is_misaligned = has_tensor_cores and out.numel * a.shape[-1] > _WORTH_ALIGNMENT
    is_misaligned &= not all(_has_aligned_rows(spec, ends=True) for spec in (a, b, out))
    first: list[Provider] = [cublaslt]
    if rows > 1 and is_skinny(problem.op, problem.inputs):
        is_likely = rows <= SKINNY_WINS and a.shape[-1] <= _LONG_SUM * out.shape[-1]
        first = [skinny, cublaslt] if is_likely else [cublaslt, skinny]
    if rows <= gemv.MOST_ROWS:  # From three rows on, tensor cores begin to pay.
        is_ours = rows < 3 or is_misaligned or not has_tensor_cores
        first = [few_rows, *first] if is_ours else [*first, few_rows]
        return [*first, unfused, repacked, tiled]
    if is_misaligned:
        ours: list[Provider] = [skinny] * (skinny in first)  # It stores rows of any length.
        return [*ours, tensor_cores, realigned, padded, cublaslt, unfused, repacked, tiled]
    if rows <= _MOST_GEMV_ROWS and not has_tensor_cores:
        first.insert(out.numel * a.shape[-1] > 2 * SMALL_PRODUCT, few_rows)
    return [*first, tensor_cores, unfused, repacked, padded, tiled]


def _has_aligned_rows(matrix: Spec, *, ends: bool = False) -> bool:
    """Its rows lie along the dimension of the least stride."""
    if not matrix.moving_dims:
        return matrix.align == MAX_ALIGN
    return matrix.has_aligned_rows(min(matrix.moving_dims, key=lambda d: abs(matrix.strides[d])), ends=ends)


def few_rows(task: Task) -> Iterator[Candidate]:
    return gemv.candidates(task, operands_of(task.problem))


def _matrices(problem: Problem) -> list[Spec]:
    """All operands as (batch..., rows, columns), with as few batch dimensions as their strides allow."""
    *batch, m, n = problem.outputs[0].shape
    a, b = (spec.broadcast((*batch, *spec.shape[-2:])) for spec in problem.inputs[:2])
    specs = [a, b, *epilogue_operands(problem)]
    # If all matrices share b, their rows may be one tall matrix.
    steps = [(*spec.strides[:-2], 0 if index == 1 else spec.strides[-2]) for index, spec in enumerate(specs)]
    sizes, strides = collapse((*batch, m), steps)
    if len(sizes) == 1 and not strides[1][0]:
        tall = [
            spec.view((1, sizes[0], spec.shape[-1]), (0, *row, spec.strides[-1]))
            for spec, row in zip(specs, strides, strict=True)
        ]
        return [tall[0], b.view((1, b.shape[-2], n), (0, *b.strides[-2:])), *tall[2:]]
    sizes, strides = collapse(batch, [spec.strides[:-2] for spec in specs])
    return [
        spec.view((*sizes, *spec.shape[-2:]), (*outer, *spec.strides[-2:]))
        for spec, outer in zip(specs, strides, strict=True)
    ]


def _product(task: Task) -> tuple[Product, tuple[Pointer, ...]]:
    """The problem in cuBLASLt's terms, and the operands of its command."""
    from cobia.cuda.libraries.cublaslt.gemm import Product

    libraries.require(libraries.CUBLASLT, task.context)
    pattern = libraries.epilogue_pattern(task.problem, ("relu", "gelu_tanh"))
    specs = _matrices(task.problem)
    a, b, d = specs[0], specs[1], specs[-1]
    if d.ndim > 3:
        raise Refused("the batch dimensions do not merge into one")
    roles: dict[str, Any] = {}
    pointers: dict[str, Pointer] = {}
    for position in reversed(pattern.addends):
        spec = specs[position]
        role = "bias" if spec.moving_dims in ([1], [2]) and "bias" not in roles else "addend"
        if role in roles:
            raise Refused("it adds one bias and one matrix at most")
        if role == "bias":
            spec = spec.permute((2,) if spec.moving_dims == [2] else (1, 0))
            spec = spec.view((spec.shape[0], 1)[: spec.ndim], spec.strides)
        roles[role], pointers[role] = spec, Pointer(position)
    options = task.problem.options
    roles |= {"tf32": options.tf32, "sum_in_16_bits": options.sum_in_16_bits}
    try:
        product = Product.of(a, b, d, **roles, activation=pattern.activation)
    except ArgumentError as error:
        raise Refused(str(error)) from None
    out, bias, addend = Pointer(len(specs) - 1), pointers.get("bias", Pointer(NULL)), pointers.get("addend")
    return product, (*product.arguments(Pointer(0), Pointer(1), out, bias, addend), Pointer(WORKSPACE))


def cublaslt(task: Task) -> Iterator[Candidate]:
    from cobia.cuda.libraries.cublaslt.gemm import CublasLtMatmul, Gemm

    product, operands = _product(task)
    gemm, options = Gemm(product, task.context.ordinal), task.problem.options
    itemsize = max(spec.dtype.itemsize for spec in task.problem.operands)
    versions = partial(libraries.version_of, task.context)

    def reason_to_refuse(algorithm: Algorithm) -> str | None:
        if options.excludes(f"cuBLASLt {algorithm.name}"):
            return EXCLUDED
        reason = errata.of_algorithm(algorithm, product, itemsize, versions).refused
        if reason and not algorithm.has_large_clusters:  # Those have close rivals, and no patch to install.
            libraries.warn(f"cobia avoids cuBLASLt's algo{algorithm.index}, and so may be slower: {reason}")
        return reason

    limit = _WORKSPACE if options.workspace_limit is None else min(options.workspace_limit, _WORKSPACE)
    left = 4 if not task.thorough else 8 if options.varies else 16
    algorithms = [gemm.algorithm(task.winner.engine)] if task.winner else gemm.algorithms(limit, left)
    # The heuristics may name nothing but settings of one algorithm. With less alignment they name older ones.
    for align in (MAX_ALIGN, MAX_ALIGN // 2):
        if algorithms and all(map(reason_to_refuse, algorithms)):
            algorithms = [algorithms[0], *gemm.algorithms(limit, _MOST_ALGORITHMS, align)]
    if not algorithms:
        raise Refused("it has no algorithm for these operands")
    # Its tiles suit only some sizes of a bucket. At those, the heuristics name the race's winner too.
    algorithms.sort(key=lambda each: f"cuBLASLt {each.name}" not in [won.name for won in task.standings[:1]])

    for name, algorithm in {f"cuBLASLt {each.name}": each for each in algorithms}.items():
        if reason := reason_to_refuse(algorithm):
            yield Candidate(name, Plan, refused=reason)
        elif left:
            left -= 1
            call = CublasLtMatmul(product, bytes(algorithm.algo), algorithm.workspace)
            plan = partial(
                Plan, name, (Command(call, operands),), algorithm.workspace, algorithm.deterministic
            )
            yield Candidate(name, plan, save_engine=algorithm.serialize, settings=("cuBLASLt",))


def repacked(task: Task) -> Iterator[Candidate]:
    """Copies what cuBLASLt cannot address, or only slowly."""
    problem = task.problem
    (out,) = problem.outputs
    if all(map(_suits, (*problem.inputs[:2], out))) and _matrices(problem)[0].ndim == 3:
        return
    libraries.require(libraries.CUBLASLT, task.context)

    def body(a: Tensor, b: Tensor, *rest: Tensor) -> None:
        batch = out.shape[:-2]
        a, b = (x if prod(x.shape[:-2]) == 1 else x.expand(*batch, *x.shape[-2:]) for x in (a, b))
        operands = [x if _suits(x.spec) else packed(x, range(x.ndim)) for x in (a, b)]
        if [x.spec for x in operands] == list(problem.inputs[:2]) and is_packed(out, range(out.ndim)):
            raise Refused("it is the epilogue's operands that are in the way")
        write_by_way_of(range(out.ndim), problem.op, [*operands, *rest[:-1]], rest[-1])

    yield composite("repacked", task, body)


def realigned(task: Task) -> Iterator[Candidate]:
    """Copies a factor's rows to aligned addresses. Unlike padding, that leaves the other factor alone."""
    problem, step = task.problem, MAX_ALIGN // task.problem.inputs[0].dtype.itemsize
    is_aligned = [_has_aligned_rows(spec) for spec in problem.inputs[:2]]

    def aligned(x: Tensor) -> Tensor:
        if abs(x.strides[-1]) > abs(x.strides[-2]):
            return aligned(x.mT).mT
        return pad(x, (0, -x.shape[-1] % step))[..., : x.shape[-1]]

    def body(a: Tensor, b: Tensor, *rest: Tensor) -> None:
        factors = [x if is_fine else aligned(x) for x, is_fine in zip((a, b), is_aligned, strict=True)]
        dispatch.write(problem.op, [*factors, *rest[:-1]], rest[-1])

    takes_output = problem.inputs[0].dtype.is_low_precision or _has_aligned_rows(problem.outputs[0])
    if not all(is_aligned) and takes_output and has_wgmma(task.context):
        yield composite("realigned", task, body)


def padded(task: Task) -> Iterator[Candidate]:
    """Pads rows of odd lengths with zeros. For rows that are not aligned, cuBLASLt has only slow kernels."""
    problem = task.problem
    a, b, *_ = problem.inputs
    (m, k), n, step = a.shape[-2:], b.shape[-1], MAX_ALIGN // a.dtype.itemsize
    suits_wgmma = has_wgmma(task.context) and column_dim(problem.op, problem.inputs) is not None
    if suits_wgmma and not problem.options.excludes("wgmma"):
        return  # That needs no more than `realigned`.
    if not problem.allows_tensor_cores or min(_matrices(problem)[0].shape[-2], k, n) < _WORTH_PADDING:
        return
    a_by_rows, b_by_rows = (abs(spec.strides[-1]) <= abs(spec.strides[-2]) for spec in (a, b))
    extra_m, extra_k, extra_n = (
        -m % step * (not a_by_rows),
        -k % step * (a_by_rows or not b_by_rows),
        -n % step,
    )
    if not (extra_m or extra_k or extra_n):
        return
    libraries.require(libraries.CUBLASLT, task.context)

    def with_zeros(x: Tensor, rows: int, columns: int, by_rows: bool) -> Tensor:
        if not (rows or columns):
            return x
        return pad(x, (0, columns, 0, rows)) if by_rows else pad(x.mT, (0, rows, 0, columns)).mT

    def body(a: Tensor, b: Tensor, *rest: Tensor) -> None:
        operands = with_zeros(a, extra_m, extra_k, a_by_rows), with_zeros(b, extra_k, extra_n, b_by_rows)
        product = dispatch.apply(fused.split(problem.op, problem.inputs).op, *operands)
        finish(problem.op, product[..., :m, :n], *rest)

    yield composite("padded", task, body)


def _suits(spec: Spec) -> bool:
    dims = list(range(spec.ndim))
    return is_packed(spec, dims) or is_packed(spec, [*dims[:-2], dims[-1], dims[-2]])


def simt_seconds(multiplications: int, depth: int) -> float:
    """Roughly, for a product without tensor cores, in which a block's sums have `depth` terms."""
    return max(multiplications / 4e12, depth * 1e-7)


def tiled(task: Task) -> Iterator[Candidate]:
    depth = task.problem.inputs[0].shape[-1]
    size = task.problem.outputs[0].numel * depth
    yield Candidate(
        "matmul", partial(_tiled, task), last_resort=size > SMALL_PRODUCT, seconds=simt_seconds(size, depth)
    )


def _tiled(task: Task) -> Plan:
    a, b, *rest = _matrices(task.problem)
    *batch, m, n = rest[-1].shape
    tiles = [*batch, ceil_div(m, TILE), ceil_div(n, TILE)]
    epilogue = bind_epilogue(task.problem, rest)
    return kernel_plan(
        task.context,
        "matmul",
        constants={
            **epilogue.constants,
            "T": a.dtype,
            "A_ALONG_K": abs(a.strides[-1]) <= abs(a.strides[-2]),
            "B_ALONG_K": abs(b.strides[-2]) <= abs(b.strides[-1]),
            "OUT_ALONG_N": abs(rest[-1].strides[-1]) <= abs(rest[-1].strides[-2]),
        },
        params={
            **named(task.problem.operands, "a b"),
            "epilogue": epilogue.operands,
            "p": {
                "rows": m,
                "columns": n,
                "depth": a.shape[-1],
                "tiles": tiles,
                "a_strides": a.strides,
                "b_strides": b.strides,
            },
        },
        grid=prod(tiles),
        code=epilogue.code,
    )
