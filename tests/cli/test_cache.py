"""`cobia cache`."""

import os
import re

import pytest

from cobia.cli import main
from cobia.cuda.tuning import winners
from cobia.driver import disk_cache, nvrtc


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("COBIA_CACHE_DIR", str(tmp_path / "cache"))
    for key in "ab":
        nvrtc._cubins.put(key, bytes(1 << 20))
    winners._disk().put("c", b"[]")
    return tmp_path / "cache"


@pytest.fixture
def counts(capsys):
    def run(*arguments):
        assert main(["cache", *arguments]) == 0
        return {name: int(n) for name, n in re.findall(r"(\w+) +(\d+) file", capsys.readouterr().out)}

    return run


def test_it_shows_and_clears(root, counts, capsys):
    main(["cache"])
    assert re.match(rf"{re.escape(str(root))}\n +kernels +2 files +2\.0 MiB", capsys.readouterr().out)
    assert counts("clear", "tuning") == {"tuning": 1}
    assert counts() == {"kernels": 2, "tuning": 0}
    assert counts("clear") == {"kernels": 2, "tuning": 0}
    assert counts("show", "kernels") == {"kernels": 0}
    assert nvrtc._cubins.get("a") is None


def test_old_versions_and_abandoned_drafts_go_too(root, counts):
    disk_cache.DiskCache("tuning", 999).put("d", b"")
    entry = next((root / "kernels").iterdir())
    entry.with_suffix(f".{'0' * 16}.tmp").touch()
    entry.with_suffix(f".{'1' * 16}.tmp").write_bytes(entry.read_bytes()[:200])
    assert counts("clear") == {"kernels": 4, "tuning": 2}
    assert [path for path in root.rglob("*") if path.is_file()] == []


def test_only_what_cobia_wrote_is_deleted(root, counts):
    ours = {path for path in root.rglob("*") if path.is_file()}
    kernels = root / "kernels"
    entry = next(kernels.iterdir())
    (kernels / ("a" * 64)).mkdir()
    for copy in (
        root / entry.name,
        kernels / "backup",
        kernels / ("a" * 64) / entry.name,
        kernels / ("b" * 64),
    ):
        copy.write_bytes(entry.read_bytes())
    for name in ("mine.cu", "c" * 64, f"{'c' * 64}.{'0' * 16}.tmp"):
        (kernels / name).write_text("someone else's")
    (kernels / ("d" * 64)).touch()
    os.mkfifo(kernels / ("e" * 64))
    (root / "tuning" / entry.name).symlink_to(root / entry.name)
    before = set(root.rglob("*"))
    assert counts("clear") == {"kernels": 2, "tuning": 1}
    assert set(root.rglob("*")) == before - ours


@pytest.mark.parametrize("place", ["absent", "a file"])
def test_no_folder_is_an_empty_cache(tmp_path, monkeypatch, counts, place):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("COBIA_CACHE_DIR", str(tmp_path / place))
    assert counts("clear") == {"kernels": 0, "tuning": 0}
    assert os.listdir(tmp_path) == ["a file"]


def test_a_read_only_cache_is_not_said_to_be_cleared(root, monkeypatch, capsys):
    def refuse(path, **_):  # chmod would not stop root.
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr("pathlib.Path.unlink", refuse)
    assert main(["cache", "clear"]) == 1
    out, err = capsys.readouterr()
    assert not out and re.fullmatch(r"cobia: .*Permission denied.*kernels.*\n", err)
