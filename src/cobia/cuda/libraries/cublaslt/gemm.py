"""One product: its descriptors, its algorithms and its launch."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from cobia.core.dtypes import DType, float16, float32, float64
from cobia.core.errors import ArgumentError, FileFormatError
from cobia.core.layout import Spec
from cobia.cuda.libraries.cublaslt import api
from cobia.cuda.libraries.cublaslt.matrices import Matrix, arrange, validate
from cobia.driver.streams import Stream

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
        self.name = " ".join([f"algo{setting(api.CUBLASLT_ALGO_CONFIG_ID, c_int)}", *words])

    def serialize(self) -> str:
        """Text for `Gemm.algorithm`. It holds for this version of the library alone."""
        return f"{api.library().cublasLtGetVersion()}:{bytes(self.algo).hex()}"

    def __repr__(self) -> str:
        return f"<Algorithm {self.name}>"


class Gemm:
    """d = activation(a @ b + bias + addend), for operands of shape (batch, rows, columns).

    A bias of shape (N,) runs along the columns of d, and one of shape (M, 1) along its rows. An input may
    have a batch of 1. Raises `ArgumentError` if cuBLASLt cannot express the problem.
    """

    def __init__(
        self,
        a: Spec,
        b: Spec,
        d: Spec,
        *,
        bias: Spec | None = None,
        addend: Spec | None = None,
        activation: str | None = None,
        tf32: bool = False,
        sum_in_16_bits: bool = False,
        ordinal: int,
    ) -> None:
        if activation not in _ACTIVATIONS:
            raise ArgumentError(f'cuBLASLt has the activations "relu" and "gelu_tanh", not {activation!r}')
        validate(a, b, d, bias, addend)
        self.matrices = arrange(a, b, d, bias, addend)
        self._dtype = a.dtype
        self._ordinal = ordinal
        self._layouts = [
            self._layout(matrix, spec.dtype, batch=d.shape[0])
            for matrix, spec in zip(self.matrices, (a, a, d, d), strict=True)
        ]

        compute = api.CUBLAS_COMPUTE_64F if d.dtype is float64 else api.CUBLAS_COMPUTE_32F
        if tf32 and a.dtype is float32:
            compute = api.CUBLAS_COMPUTE_32F_FAST_TF32
        # Tensor cores can sum in float16, but not in bfloat16: there only a split's partial sums are rounded.
        self._rounds_sums = sum_in_16_bits and d.dtype.is_low_precision
        self._scale = float16 if self._rounds_sums and d.dtype is float16 else d.dtype.accumulator
        if self._scale is float16:
            compute = api.CUBLAS_COMPUTE_16F
        self._operation = api.Descriptor("cublasLtMatmulDesc", compute, api.DATA_TYPES[self._scale])
        transposes = (api.CUBLASLT_MATMUL_DESC_TRANSA, api.CUBLASLT_MATMUL_DESC_TRANSB)
        for attribute, matrix in zip(transposes, self.matrices, strict=False):
            self._operation.set(attribute, c_int(api.CUBLAS_OP_T if matrix.transposed else api.CUBLAS_OP_N))
        epilogue = _ACTIVATIONS[activation] | (api.CUBLASLT_EPILOGUE_BIAS if bias else 0)
        self._operation.set(
            api.CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(epilogue or api.CUBLASLT_EPILOGUE_DEFAULT)
        )
        if bias:  # The heuristics read only the alignment from it.
            self._operation.set(api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(bias.align))

        self._lock = threading.Lock()  # The bias's address is a part of the operation, which `run` changes.
        self._beta = 1 if addend else 0
        self._launch: Callable[..., None] | None = None

    def algorithms(self, workspace_limit: int, count: int) -> list[Algorithm]:
        """Up to `count` algorithms, the likely fastest first. There may be none."""
        preference = self._preference(workspace_limit)
        results, found = (api.cublasLtMatmulHeuristicResult_t * count)(), c_int()
        with self._lock:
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
        with self._lock:
            api.call("cublasLtMatmulAlgoCheck", *self._problem(), algo, byref(result))
        # That check knows nothing of the addresses.
        for attribute, matrix in enumerate(self.matrices, api.CUBLASLT_ALGO_CAP_MIN_ALIGNMENT_A_BYTES):
            if (needed := api.read("cublasLtMatmulAlgoCapGetAttribute", algo, attribute)) > matrix.align:
                raise ArgumentError(f"the algorithm needs an alignment of {needed} bytes, not {matrix.align}")
        return Algorithm(algo, result.workspaceSize)

    def run(
        self,
        algorithm: Algorithm,
        a: int,
        b: int,
        d: int,
        bias: int,
        addend: int,
        workspace: int,
        stream: Stream,
    ) -> None:
        """Launch on `stream`. The operands are addresses, with 0 for those that are absent."""
        with self._lock:
            if self._launch is None:
                self._launch = self._launcher()
            self._launch(algorithm, a, b, addend or d, d, bias, workspace, stream.handle)

    def _launcher(self) -> Callable[..., None]:
        """A call of cublasLtMatmul whose arguments are made once, and then only changed in place."""
        matmul, set_attribute = api.library().cublasLtMatmul, api.library().cublasLtMatmulDescSetAttribute
        handle, operation, a_layout, b_layout, c_layout, d_layout = self._problem()
        alpha, beta = (np.array(value, self._scale.numpy).tobytes() for value in (1, self._beta))
        first, second, c, d, bias, workspace, stream = (c_void_p() for _ in range(7))
        a, b = (second, first) if self.matrices[3].transposed else (first, second)
        size = c_size_t()
        set_bias = (
            operation,
            api.CUBLASLT_MATMUL_DESC_BIAS_POINTER,
            byref(bias),
            c_size_t(ctypes.sizeof(bias)),
        )

        def launch(algorithm: Algorithm, *addresses: int) -> None:
            last_bias = bias.value
            a.value, b.value, c.value, d.value, bias.value, workspace.value, stream.value = addresses
            size.value = algorithm.workspace
            if bias.value != last_bias and (status := set_attribute(*set_bias)):
                raise api.failure("cublasLtMatmulDescSetAttribute", status)
            if status := matmul(
                handle, operation, alpha, first, a_layout, second, b_layout, beta, c, c_layout, d, d_layout,
                algorithm.algo, workspace, size, stream,
            ):  # fmt: skip
                raise api.failure("cublasLtMatmul", status)

        return launch

    def _problem(self) -> list[c_void_p]:
        return [api.handle_for(self._ordinal), *(each.pointer for each in (self._operation, *self._layouts))]

    def _layout(self, matrix: Matrix, dtype: DType, batch: int) -> api.Descriptor:
        sizes = c_uint64(matrix.rows), c_uint64(matrix.columns), c_int64(matrix.leading)
        layout = api.Descriptor("cublasLtMatrixLayout", api.DATA_TYPES[dtype], *sizes)
        if batch > 1:
            layout.set(api.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int(batch))
            layout.set(api.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(matrix.batch_stride))
        return layout

    def _preference(self, workspace_limit: int) -> api.Descriptor:
        preference = api.Descriptor("cublasLtMatmulPreference")
        preference.set(api.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(workspace_limit))
        if self._dtype.is_low_precision and not self._rounds_sums:  # The other schemes round partial sums.
            preference.set(
                api.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                c_uint32(api.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE),
            )
        for attribute, matrix in enumerate(self.matrices, api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES):
            preference.set(attribute, c_uint32(matrix.align))
        return preference
