"""cobia as a user installs it: from a wheel or a git URL, into an environment away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT
from tests.models.checkpoints import PHOTO, TINY, write_resnet

pytest.importorskip("hatchling", reason="building with no network needs hatchling, from the `test` extra")

OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check")


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def new_environment(folder):
    """It borrows this one's packages, so nothing is downloaded, but neither cobia nor those for CUDA."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    hidden = "import sys; sys.modules.update(cuda=None, nvidia=None, torch=None, transformers=None)"
    (packages / "borrowed.pth").write_text("\n".join([*borrowed, hidden]))
    return folder / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that a file which git ignores is missed here too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "-m", "All"]):
        run("git", *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(new_environment(folder / "env") / "python", "-m", "pip", "wheel", *OFFLINE, repository, cwd=folder)
    (path,) = folder.glob("cobia-*-py3-none-any.whl")
    return path


def test_the_wheel_has_every_source_file_and_no_other(wheel):
    files = (
        path for path in (ROOT / "src").rglob("*") if path.suffix in (".py", ".cu", ".cuh", ".def", ".typed")
    )
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert "cobia/cuda/include/common.cuh" in packed


def test_only_an_extra_brings_cuda_and_each_brings_one(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        requirements = list(map(Requirement, message_from_bytes(archive.read(name)).get_all("Requires-Dist")))

    def needs(extra):
        return {
            r.name: r.specifier for r in requirements if not r.marker or r.marker.evaluate({"extra": extra})
        }

    assert set(needs("")) == {"numpy", "ml-dtypes"}
    assert not [name for name in needs("models") if name.startswith(("cuda", "nvidia"))]
    for extra, ours, other in (("cuda", "13", "12"), ("cuda12", "12", "13")):
        wanted = needs(extra)
        assert [name for name in wanted if "cudnn" in name] == [f"nvidia-cudnn-cu{ours}"]
        for name in ("cuda-bindings", "cuda-toolkit"):
            assert f"{ours}.9.9" in wanted[name] and f"{other}.9.9" not in wanted[name]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_classify_runs(origin, wheel, repository, tmp_path):
    scripts = new_environment(tmp_path / "env")
    source = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    install = scripts / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile"
    run(*install, source, cwd=tmp_path)
    assert f" in {tmp_path / 'env'}" in run(scripts / "cobia", "info", cwd=tmp_path).splitlines()[0]

    write_resnet(tmp_path / "tiny", **TINY)
    printed = run(scripts / "cobia", "classify", PHOTO, "--model", "tiny", cwd=tmp_path)
    assert printed.startswith("tiny on cpu") and printed.count("LABEL_") == 5
