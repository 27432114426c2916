import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import cobia as cb


@pytest.fixture(scope="module")
def model(tiny_llama):
    return cb.models.load(tiny_llama[0], "cpu")


@pytest.fixture
def overflowing(llama_folder, device):
    """A float16 model in which token 0, the padding of prompts, has an infinite embedding."""
    path = llama_folder / "model.safetensors"
    weights = {name: array.astype(np.float16) for name, array in load_file(path).items()}
    weights["model.embed_tokens.weight"][0] = np.inf
    save_file(weights, path)
    with cb.options(tune=False):
        yield cb.models.load(llama_folder, device)
