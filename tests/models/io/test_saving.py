"""`save_weights`."""

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import cobia as cb
from tests.ops.layouts import INPUT_LAYOUTS, Placed
from tests.ops.records import EVERY_DTYPE

VALUES = np.arange(24).reshape(2, 3, 4)


def test_every_dtype_and_layout_is_read_back_by_both_readers(tmp_path, device):
    weights = {str(dtype): cb.asarray(VALUES.astype(dtype.numpy), device=device).mT for dtype in EVERY_DTYPE}
    weights |= {
        name: Placed(VALUES.astype("f4"), device, each).tensor for name, each in INPUT_LAYOUTS.items()
    }
    weights |= {"scalar": weights["int8"][1, 1, 1], "empty": weights["int8"][:0], "tied": weights["float32"]}
    cb.models.save_weights(weights, path := tmp_path / "model.safetensors")
    for loaded in (cb.models.load_weights(path, "cpu"), safetensors.torch.load_file(path)):
        assert loaded.keys() == weights.keys()
        for name, weight in weights.items():
            found = cb.asarray(loaded[name])
            assert (found.dtype, found.shape, found.tolist()) == (weight.dtype, weight.shape, weight.tolist())
    assert list(tmp_path.iterdir()) == [path]


def test_other_libraries_arrays(tmp_path):
    layer = torch.nn.Linear(3, 2)
    weights = {**dict(layer.named_parameters()), "größe": VALUES[::-1].astype(">i4")}
    cb.models.save_weights(weights, str(path := tmp_path / "model.safetensors"))
    loaded = cb.models.load_weights(path, "cpu")
    assert {name: x.tolist() for name, x in loaded.items()} == {
        name: x.tolist() for name, x in weights.items()
    }


def test_weights_may_be_saved_over_the_file_that_they_map(tmp_path):
    cb.models.save_weights({"w": VALUES}, path := tmp_path / "model.safetensors")
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (old,) = cb.models.load_weights(path, "cpu").values()
    cb.models.save_weights({"a": old + 1, "w": old}, path)
    assert old.tolist() == cb.models.load_weights(path, "cpu")["w"].tolist() == VALUES.tolist()
    assert path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(failure, tmp_path, monkeypatch):
    cb.models.save_weights({"w": VALUES}, path := tmp_path / "model.safetensors")
    before = path.read_bytes()

    def write_some(arrays, file, metadata):
        file.write_bytes(b"half")
        raise failure

    monkeypatch.setattr(safetensors.numpy, "save_file", write_some)
    with pytest.raises(type(failure), match="No space left" if isinstance(failure, OSError) else None):
        cb.models.save_weights({"w": VALUES + 1}, path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("weights", "name", "error", "words"),
    [
        ([VALUES], "a", TypeError, "must map names to arrays"),
        ({1: VALUES}, "a", ValueError, "must be a string"),
        ({"__metadata__": VALUES}, "a", ValueError, "other than __metadata__"),
        ({"layer": {"w": VALUES}}, "a", TypeError, "layer: expected an array"),
        ({"w": VALUES.astype(np.complex64)}, "a", TypeError, "w: dtype complex64"),
        ({"w": VALUES}, "missing/a", OSError, "cannot write .*missing/a: No such file"),
        ({"w": VALUES}, "folder", OSError, "cannot write .*folder: Is a directory"),
    ],
)
def test_bad_input_is_refused(weights, name, error, words, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    with pytest.raises(error, match=words) as caught:
        cb.models.save_weights(weights, tmp_path / name)
    assert isinstance(caught.value, cb.Error)
    assert list(tmp_path.rglob("*")) == [folder]
