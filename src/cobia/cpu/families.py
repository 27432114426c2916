"""Every family of ops. Importing one enters its functions in the registry."""

from cobia.cpu import (  # noqa: F401
    attention,
    channel_norm,
    conv,
    creation,
    elementwise,
    grid,
    indexing,
    local_response,
    losses,
    norm,
    pool,
    products,
    quantized,
    recurrent,
    reduce,
    resample,
    row_program,
    scan,
    softmax,
)
