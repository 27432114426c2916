"""Checkpoints on disk and on the hub, whole and damaged."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, errors
from safetensors.numpy import load_file, save_file

import cobia as cb
from tests.models.checkpoints import edit_json

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 102482854\n"
INDEX = "model.safetensors.index.json"
COMMIT = "1" * 40


def shard(folder):
    """Split the checkpoint in two, and return its weights."""
    weights = {name: array.copy() for name, array in load_file(folder / "model.safetensors").items()}
    files = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, folder / file)
    write_index(folder, files)
    return weights


def write_index(folder, files):
    (folder / "model.safetensors").unlink(missing_ok=True)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


def write_raw(path, header, data, padding=0):
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + padding)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def assert_same(tensors, arrays):
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name].numpy(), array, strict=True)


def test_every_dtype_and_odd_shapes(tmp_path, device):
    names = ["float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8", "bool"]
    stored = {name: (torch.arange(6).reshape(2, 3) * 1.5).to(getattr(torch, name)) for name in names}
    stored |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3)}
    safetensors.torch.save_file(stored, tmp_path / "any.safetensors")
    loaded = cb.models.load_weights(tmp_path / "any.safetensors", device)
    for name, expected in stored.items():
        tensor = loaded[name]
        assert (tensor.device, f"torch.{tensor.dtype}") == (device, str(expected.dtype))
        assert (tensor.shape, tensor.tolist()) == (expected.shape, expected.tolist())


def test_a_cast_leaves_integers_alone(folder):
    dtypes = {tensor.dtype for tensor in cb.models.load_weights(folder, "cpu", np.float16).values()}
    assert dtypes == {cb.float16, cb.int64}


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_data_at_any_alignment_is_exact_and_writes_stay_in_memory(tmp_path, device, padding):
    values, path = np.array([1.5, -2.25, 3e-9]), tmp_path / "model.safetensors"
    write_raw(path, {"w": {"dtype": "F64", "shape": [3], "data_offsets": [0, 24]}}, values.tobytes(), padding)
    cb.models.load_weights(tmp_path, "cpu")["w"].copy_(0)
    assert_same(cb.models.load_weights(tmp_path, device), {"w": values})


def test_the_index_decides(folder):
    weights = shard(folder)
    save_file(
        {"classifier.1.bias": np.zeros(5, np.float32), "extra": np.ones(1)}, folder / "part-2.safetensors"
    )
    assert_same(cb.models.load_weights(folder, "cpu"), weights)


def test_a_single_file_wins_over_a_stale_index(folder):
    shard(folder)
    save_file({"new": np.ones(1)}, folder / "model.safetensors")
    assert_same(cb.models.load_weights(folder, "cpu"), {"new": np.ones(1)})


def test_the_config_may_name_the_weights(folder):
    (folder / "model.safetensors").rename(folder / "best.safetensors")
    save_file({"stale": np.ones(1)}, folder / "model.safetensors")
    edit_json(folder / "config.json", transformers_weights="best.safetensors")
    assert len(cb.models.load(folder, "cpu").labels) == 5
    edit_json(folder / "config.json", transformers_weights="../best.safetensors")
    with pytest.raises(cb.Error, match="transformers_weights must be the name of a file"):
        cb.models.load(folder, "cpu")


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "chat_template.jinja",
    ],
)
def test_a_dangling_link_is_named(llama_folder, name):
    (llama_folder / name).unlink(missing_ok=True)
    (llama_folder / name).symlink_to("../blobs/0123")
    with pytest.raises(FileNotFoundError, match=f"{name} is a link to ../blobs/0123, which does not exist"):
        cb.models.load(llama_folder, "cpu").tokenizer.chat([{"role": "user", "content": "Hi"}])


def test_what_stands_in_place_of_a_shard_or_a_folder_is_named(folder):
    shard(folder)
    (folder / "part-1.safetensors").unlink()
    (folder / "part-1.safetensors").mkdir()
    with pytest.raises(cb.Error, match=r"part-1\.safetensors is not a regular file"):
        cb.models.load(folder, "cpu")
    (folder / "latest").symlink_to("step-9")
    with pytest.raises(cb.Error, match="latest is a link to step-9"):
        cb.models.load(folder / "latest", "cpu")


def test_a_missing_shard(folder):
    shard(folder)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"part-1\.safetensors, which is missing; download"):
        cb.models.load(folder, "cpu")


def test_a_shard_that_lacks_its_tensor(folder):
    shard(folder)
    write_index(folder, {"absent": "part-0.safetensors"})
    with pytest.raises(ValueError, match=r"puts absent in part-0\.safetensors"):
        cb.models.load_weights(folder, "cpu")


@pytest.mark.parametrize("file", ["../outside.safetensors", "{outside}", "..\\outside.safetensors", "..", ""])
def test_shards_cannot_leave_their_folder(folder, file):
    outside = folder.parent / "outside.safetensors"
    save_file({"w": np.ones(1)}, outside)
    write_index(folder, {"w": file.format(outside=outside)})
    with pytest.raises(ValueError, match="not a file beside it"):
        cb.models.load_weights(folder, "cpu")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: LFS_POINTER, "git lfs pull"),
        ("model.safetensors", lambda data: data[:-10], "truncated"),
        ("model.safetensors", lambda data: data[:100], "truncated"),
        ("model.safetensors", lambda data: b"", "truncated"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "claims a header"),
        ("config.json", lambda data: LFS_POINTER, "git lfs pull"),
        ("config.json", lambda data: data[:-10], "not valid JSON"),
        ("config.json", lambda data: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: data + b" " * (32 << 20), "too large"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(cb.Error, match=f"{name}.*{message}"):
        cb.models.load(folder, "cpu")


def test_a_dtype_that_cobia_lacks(tmp_path):
    save_file({"codes": np.ones(2, np.uint16)}, tmp_path / "model.safetensors")
    with pytest.raises(cb.Error, match="codes is stored as U16"):
        cb.models.load_weights(tmp_path, "cpu")


def test_pickles_are_never_read(folder):
    (folder / "model.safetensors").unlink()
    torch.save({}, folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pytorch_model\.bin.*convert"):
        cb.models.load(folder, "cpu")


def test_a_config_with_a_byte_order_mark(folder):
    (folder / "config.json").write_bytes(b"\xef\xbb\xbf" + (folder / "config.json").read_bytes())
    assert len(cb.models.load(folder, "cpu").labels) == 5


def test_bad_arguments(folder):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        cb.models.load(str(folder / "absent"), "cpu")
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        cb.models.load(folder / "config.json", "cpu")
    with pytest.raises(TypeError, match="int32"):
        cb.models.load(folder, "cpu", cb.int32)
    with pytest.raises(ValueError, match="unknown device"):
        cb.models.load(folder, "gpu")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A mock of the hub that serves `folder`. It is the list of the files asked for."""
    home = tmp_path / "hub" / "models--owner--tiny"
    requests = []

    def download(repository, name, revision):
        requests.append(name)
        if not (folder / name).exists():
            (home / ".no_exist" / COMMIT).mkdir(parents=True, exist_ok=True)
            (home / ".no_exist" / COMMIT / name).touch()
            raise errors.EntryNotFoundError(name)
        for path in (home / "refs", home / "snapshots" / COMMIT):
            path.mkdir(parents=True, exist_ok=True)
        (home / "refs" / "main").write_text(COMMIT)
        return shutil.copy(folder / name, home / "snapshots" / COMMIT)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home.parent))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return requests


@pytest.mark.parametrize("sharded", [False, True])
def test_a_cached_repository_costs_no_request(folder, hub, sharded):
    weights = shard(folder) if sharded else load_file(folder / "model.safetensors")
    cb.models.load("owner/tiny", "cpu")
    assert "config.json" in hub
    hub.clear()
    cb.models.load("owner/tiny", "cpu")
    assert_same(cb.models.load_weights("owner/tiny", "cpu"), weights)
    assert hub == []


def test_an_interrupted_download_is_completed(folder, hub):
    shard(folder)
    cb.models.load("owner/tiny", "cpu")
    next(Path(constants.HF_HUB_CACHE).rglob("part-1.safetensors")).unlink()
    hub.clear()
    cb.models.load("owner/tiny", "cpu")
    assert hub == ["part-1.safetensors"]


def test_a_cached_repository_needs_no_slow_import(hub, run_python):
    cb.models.load("owner/tiny", "cpu")
    code = """
        import sys, cobia
        cobia.models.load("owner/tiny", "cpu")
        print({"huggingface_hub.file_download", "ml_dtypes", "torch", "PIL"} & set(sys.modules))
    """
    env = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    assert run_python(code, env=env, emulate=False).stdout == "set()\n"


def test_a_tokenizer_is_downloaded_with_its_template_and_then_costs_no_request(folder, llama_folder, hub):
    shutil.copytree(llama_folder, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text("The file wins")
    cb.models.load("owner/tiny", "cpu").tokenizer.encode("Hi")
    hub.clear()
    tokenizer = cb.models.load("owner/tiny", "cpu").tokenizer
    assert (tokenizer.decode(tokenizer.chat([{"role": "user"}])), hub) == ("The file wins", [])


def test_a_mirror_that_cannot_say_that_a_file_is_absent(folder, hub, monkeypatch):
    shard(folder)
    serve = huggingface_hub.hf_hub_download

    def download(repository, name, revision):
        if name == "model.safetensors":
            raise errors.LocalEntryNotFoundError("no connection")
        return serve(repository, name, revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert len(cb.models.load("owner/tiny", "cpu").labels) == 5


def test_an_unreachable_hub(hub, monkeypatch):
    def download(*args, **kwargs):
        raise errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(cb.Error, match=r"owner/tiny.*could not be downloaded: no connection"):
        cb.models.load("owner/tiny", "cpu")
