"""Pretrained models, read from Hugging Face checkpoints and written on cobia's public functions."""

from cobia.models.loading import load, load_weights
from cobia.models.saving import save_weights

__all__ = ["load", "load_weights", "save_weights"]
