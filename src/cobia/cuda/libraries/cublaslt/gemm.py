"""One product: its descriptors, its algorithms and its launch."""

from __future__ import annotations

import struct
import threading
from ctypes import byref, c_int, c_int64, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cobia.core.device import Device
from cobia.core.dtypes import float16, float32, float64
from cobia.core.errors import ArgumentError, FileFormatError
from cobia.core.layout import MAX_ALIGN, Spec
from cobia.core.plan import Call, Launcher
from cobia.cuda.libraries.cublaslt import api
from cobia.cuda.libraries.cublaslt.matrices import Matrix, arrange, validate
from cobia.driver.context import get_context
from cobia.driver.streams import Stream

T = TypeVar("T")

_ACTIVATIONS = {None: 0, "relu": api.CUBLASLT_EPILOGUE_RELU, "gelu_tanh": api.CUBLASLT_EPILOGUE_GELU}


class Algorithm:
    """A kernel with its settings. It needs `workspace` bytes of device memory, aligned to 256."""

    def __init__(self, algo: Any, workspace: int) -> None:
        self.algo = api.cublasLtMatmulAlgo_t(*algo)
        self.workspace = workspace

        def setting(attribute: int, c_type: Any = c_uint32) -> int:
            return api.read("cublasLtMatmulAlgoConfigGetAttribute", self.algo, attribute, c_type)

        scheme = setting(api.CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME)
        self.deterministic = scheme != api.CUBLASLT_REDUCTION_SCHEME_INPLACE
        settings = {
            "tile": setting(api.CUBLASLT_ALGO_CONFIG_TILE_ID),
            "stages": setting(api.CUBLASLT_ALGO_CONFIG_STAGES_ID),
            "split": setting(api.CUBLASLT_ALGO_CONFIG_SPLITK_NUM, c_int),
            "reduce": scheme,
            "cluster": setting(api.CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, c_uint16),
            "swizzle": setting(api.CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING),
            "option": setting(api.CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION),
        }
        words = [f"{name}={value}" for name, value in settings.items() if value]
        self.index = setting(api.CUBLASLT_ALGO_CONFIG_ID, c_int)
        self.has_large_clusters = settings["cluster"] not in api.SMALL_CLUSTERS
        self.name = " ".join([f"algo{self.index}", *words])

    def serialize(self) -> str:
        """Text for `Gemm.algorithm`. It holds for this version of the library alone."""
        return f"{api.library().cublasLtGetVersion()}:{bytes(self.algo).hex()}"

    def __repr__(self) -> str:
        return f"<Algorithm {self.name}>"


class Product(NamedTuple):
    """All that cuBLASLt's descriptors are made from, in its own terms and codes."""

    matrices: tuple[Matrix, ...]  # A, B, C and D.
    batch: int
    input_type: int
    output_type: int
    compute_type: int
    scale_type: int
    epilogue: int
    beta: int
    exact_partial_sums: bool  # The search leaves out split-K schemes that round them to the output's type.

    @staticmethod
    def of(
        a: Spec,
        b: Spec,
        d: Spec,
        *,
        bias: Spec | None = None,
        addend: Spec | None = None,
        activation: str | None = None,
        tf32: bool = False,
        sum_in_16_bits: bool = False,
    ) -> Product:
        """d = activation(a @ b + bias + addend), for operands of shape (batch, rows, columns).

        A bias of shape (N,) runs along the columns of d, and one of shape (M, 1) along its rows. An input may
        have a batch of 1. Raises `ArgumentError` if cuBLASLt cannot express the problem.
        """
        if activation not in _ACTIVATIONS:
            raise ArgumentError(f'cuBLASLt has the activations "relu" and "gelu_tanh", not {activation!r}')
        validate(a, b, d, bias, addend)
        compute = api.CUBLAS_COMPUTE_64F if d.dtype is float64 else api.CUBLAS_COMPUTE_32F
        if tf32 and a.dtype is float32:
            compute = api.CUBLAS_COMPUTE_32F_FAST_TF32
        # Tensor cores can sum in float16, but not in bfloat16: there only a split's partial sums are rounded.
        rounds_sums = sum_in_16_bits and d.dtype.is_low_precision
        scale = float16 if rounds_sums and d.dtype is float16 else d.dtype.accumulator
        epilogue = _ACTIVATIONS[activation] | (api.CUBLASLT_EPILOGUE_BIAS if bias else 0)
        return Product(
            matrices=tuple(arrange(a, b, d, bias, addend)),
            batch=d.shape[0],
            input_type=api.DATA_TYPES[a.dtype],
            output_type=api.DATA_TYPES[d.dtype],
            compute_type=api.CUBLAS_COMPUTE_16F if scale is float16 else compute,
            scale_type=api.DATA_TYPES[scale],
            epilogue=epilogue or api.CUBLASLT_EPILOGUE_DEFAULT,
            beta=1 if addend else 0,
            exact_partial_sums=a.dtype.is_low_precision and not rounds_sums,
        )

    def arguments(self, a: T, b: T, d: T, bias: T, addend: T | None) -> tuple[T, ...]:
        """Our operands as cuBLASLt's A, B, C, D and bias."""
        return *((b, a) if self.matrices[3].transposed else (a, b)), addend or d, d, bias


@dataclass(frozen=True)
class CublasLtMatmul(Call[Stream]):
    """Its operands are those of `Product.arguments`, and then the workspace."""

    product: Product
    algorithm: bytes  # A `cublasLtMatmulAlgo_t`, which holds for this version of the library alone.
    workspace: int

    def load(self, device: Device) -> Launcher[Stream]:
        with get_context(device.ordinal) as context:
            return context.guard(Gemm(self.product, device.ordinal).launcher(self.algorithm, self.workspace))


class Gemm:
    """The descriptors of a product."""

    def __init__(self, product: Product, ordinal: int) -> None:
        self._product, self._ordinal = product, ordinal
        self._bias: int | None = 0  # The address that a launch last gave the operation.
        types = product.input_type, product.input_type, product.output_type, product.output_type
        self._layouts = list(map(self._layout, product.matrices, types))
        self._operation = api.Descriptor("cublasLtMatmulDesc", product.compute_type, product.scale_type)
        transposes = (api.CUBLASLT_MATMUL_DESC_TRANSA, api.CUBLASLT_MATMUL_DESC_TRANSB)
        for attribute, matrix in zip(transposes, product.matrices, strict=False):
            self._operation.set(attribute, c_int(api.CUBLAS_OP_T if matrix.transposed else api.CUBLAS_OP_N))
        self._operation.set(api.CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(product.epilogue))
        if product.epilogue & api.CUBLASLT_EPILOGUE_BIAS:  # The heuristics read only the alignment from it.
            self._operation.set(api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(MAX_ALIGN))

    def algorithms(self, workspace_limit: int, count: int, align: int = MAX_ALIGN) -> list[Algorithm]:
        """Up to `count` algorithms that `align` bytes satisfy, the likely fastest first, or none."""
        preference = self._preference(workspace_limit, align)
        results, found = (api.cublasLtMatmulHeuristicResult_t * count)(), c_int()
        search = api.library().cublasLtMatmulAlgoGetHeuristic
        status = search(*self._problem(), preference.pointer, count, results, byref(found))
        if status == api.CUBLAS_STATUS_NOT_SUPPORTED:
            return []
        if status:
            raise api.failure("cublasLtMatmulAlgoGetHeuristic", status)
        distinct: dict[str, Algorithm] = {}
        for result in results[: found.value]:
            if not result.state:
                algorithm = Algorithm(result.algo, result.workspaceSize)
                distinct.setdefault(algorithm.name, algorithm)
        return list(distinct.values())

    def algorithm(self, text: str) -> Algorithm:
        """Restore a serialised algorithm, having checked that it can run this problem."""
        release, _, digits = text.partition(":")
        if release != str(api.library().cublasLtGetVersion()):
            raise FileFormatError(f"{text[:20]!r} is not an algorithm of this version of cuBLASLt")
        try:
            algo = api.cublasLtMatmulAlgo_t.from_buffer_copy(bytes.fromhex(digits))
        except ValueError as error:
            raise FileFormatError(f"{text[:20]!r} is not a whole cuBLASLt algorithm") from error
        result = api.cublasLtMatmulHeuristicResult_t()
        api.call("cublasLtMatmulAlgoCheck", *self._problem(), algo, byref(result))
        # That check knows nothing of the addresses.
        for attribute, matrix in enumerate(
            self._product.matrices, api.CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES
        ):
            if (needed := api.read("cublasLtMatmulAlgoCapGetAttribute", algo, attribute)) > matrix.align:
                raise ArgumentError(f"the algorithm needs an alignment of {needed} bytes, not {matrix.align}")
        return Algorithm(algo, result.workspaceSize)

    def launcher(self, algorithm: bytes, workspace_bytes: int) -> Launcher[Stream]:
        """A call of cublasLtMatmul whose arguments are made once, and then only changed in place.

        So is the operation, which holds the bias's address: a `Gemm` serves one launcher.
        """
        matmul, set_attribute = api.library().cublasLtMatmul, api.library().cublasLtMatmulDescSetAttribute
        scale = next(dtype for dtype, code in api.DATA_TYPES.items() if code == self._product.scale_type)
        alpha, beta = (np.array(value, scale.numpy).tobytes() for value in (1, self._product.beta))
        algo = api.cublasLtMatmulAlgo_t.from_buffer_copy(algorithm)
        # ctypes converts an argument on every call, unless it is given the result of that.
        handle, operation, a_layout, b_layout, c_layout, d_layout = (
            c_void_p.from_param(each.value) for each in self._problem()
        )
        words = (c_void_p * 7)()
        a, b, c, d, bias, workspace, raw_stream = (c_void_p.from_buffer(words, 8 * at) for at in range(7))
        arguments = (
            handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
            byref(algo), workspace, c_size_t(workspace_bytes), raw_stream,
        )  # fmt: skip
        set_bias = operation, api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, byref(bias), c_size_t(8)
        pack, lock = struct.Struct("7P").pack_into, threading.Lock()

        def launch(addresses: tuple[int, ...], stream: Stream) -> None:
            with lock:
                pack(words, 0, *addresses, stream.handle)
                if addresses[4] != self._bias:  # `self` also keeps the descriptors.
                    self._bias = None  # In case Ctrl-C comes before it is known again.
                    if status := set_attribute(*set_bias):
                        raise api.failure("cublasLtMatmulDescSetAttribute", status)
                    self._bias = addresses[4]
                if status := matmul(*arguments):
                    raise api.failure("cublasLtMatmul", status)

        return launch

    def _problem(self) -> list[c_void_p]:
        return [api.handle_for(self._ordinal), *(each.pointer for each in (self._operation, *self._layouts))]

    def _layout(self, matrix: Matrix, data_type: int) -> api.Descriptor:
        sizes = c_uint64(matrix.rows), c_uint64(matrix.columns), c_int64(matrix.leading)
        layout = api.Descriptor("cublasLtMatrixLayout", data_type, *sizes)
        if self._product.batch > 1:
            layout.set(api.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int(self._product.batch))
            layout.set(api.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(matrix.batch_stride))
        return layout

    def _preference(self, workspace_limit: int, align: int) -> api.Descriptor:
        preference = api.Descriptor("cublasLtMatmulPreference")
        preference.set(api.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(workspace_limit))
        if self._product.exact_partial_sums:
            preference.set(
                api.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                c_uint32(api.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE),
            )
        for attribute, matrix in enumerate(
            self._product.matrices, api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES
        ):
            preference.set(attribute, c_uint32(min(matrix.align, align)))
        return preference
