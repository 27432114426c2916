"""Every family of ops. Importing one enters its providers in the registry."""

from cobia.cuda import libraries
from cobia.cuda.ops import (  # noqa: F401
    attention,
    channel_norm,
    concatenate,
    conv,
    creation,
    elementwise,
    grid,
    indexing,
    local_response,
    losses,
    multi_tensor,
    norm,
    pad,
    pool,
    products,
    recurrent,
    reduce,
    resample,
    row_program,
    scan,
    softmax,
    sort,
)
from cobia.cuda.ops.elementwise import numbers  # noqa: F401
from cobia.cuda.ops.products import quantized  # noqa: F401
from cobia.cuda.ops.tensor_cores import compound  # noqa: F401
from cobia.cuda.tuning.candidates import Provider

# A stored winner holds only for the versions of the libraries that it raced.
LIBRARY_OF: dict[Provider, str] = {
    attention.graphs.cudnn: libraries.CUDNN,
    conv.graphs.cudnn: libraries.CUDNN,
    products.cublaslt: libraries.CUBLASLT,
    recurrent.library.cudnn: libraries.CUDNN,
}
