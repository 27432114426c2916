"""The table from ATen's ops to cobia's functions. Importing a family enters its ops."""

from cobia.torch.lowerings import arithmetic, layers, movement, norms
from cobia.torch.lowerings.table import TABLE, Context, lower

__all__ = ["TABLE", "Context", "arithmetic", "layers", "lower", "movement", "norms"]
