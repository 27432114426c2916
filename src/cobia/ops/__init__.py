"""The public functions and their Ops, one module a family. These are the ones that `Tensor` calls."""

from cobia.ops.conversion import asarray, convert, copy_, is_readable, to, to_numpy
from cobia.ops.subscripts import put, take

__all__ = ["asarray", "convert", "copy_", "is_readable", "put", "take", "to", "to_numpy"]
