"""ATen's composite ops, kept whole or written anew. Importing a family enters its ops."""

from cobia.torch.composites import attention, others, random, recurrent, resampling

__all__ = ["attention", "others", "random", "recurrent", "resampling"]
