"""Building the library, and the stand-ins that it runs on when there is no GPU."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from tests.emulator import build as emulator

CAPI = Path(__file__).resolve().parents[2] / "capi"
NATIVE = Path(__file__).resolve().parent / "native"
CMAKE = shutil.which("cmake") or Path(sys.executable).with_name("cmake")
STAND_INS = ("libcuda.so.1", "libcudnn.so.9", "libcublasLt.so.13")


def in_wheels(path):
    """Where a file or folder of NVIDIA's wheels is."""
    folders = find_spec("nvidia").submodule_search_locations
    return next(found for folder in folders if (found := Path(folder, path)).exists())


def run(*command, env=None, text=True, **options):
    variables = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
    result = subprocess.run(list(map(str, command)), capture_output=True, env=variables, **options)
    assert result.returncode == 0, (
        f"{command} failed:\n{(result.stdout + result.stderr).decode(errors='replace')}"
    )
    return result.stdout.decode() if text else result.stdout


def compile_cpp(*arguments):
    """With the library's headers and NVIDIA's in reach."""
    nvidia = [in_wheels(f"{wheel}/include") for wheel in ("cudnn", "cu13")]
    folders = [NATIVE, CAPI / "src", CAPI / "include", *nvidia, CAPI.parent / "build/headers/usr/include"]
    run("g++", "-std=c++20", "-pthread", *(f"-I{folder}" for folder in folders), *arguments, "-ldl")


def build_library(folder):
    """Installs it as it comes under `plain`, and with the baracuda names under `aliased`."""
    for prefix, options in {"plain": [], "aliased": ["-DCOBIA_BARACUDA_NAMES=ON"]}.items():
        options += ["-DCMAKE_INSTALL_LIBDIR=lib", "-DCMAKE_CXX_FLAGS=-Werror"]
        run(CMAKE, "-S", CAPI, "-B", folder / "build", *options)
        run(CMAKE, "--build", folder / "build", "--parallel")
        run(CMAKE, "--install", folder / "build", "--prefix", folder / prefix)


def build_stand_ins(folder):
    folder.mkdir(exist_ok=True)
    flags, driver = ["-shared", "-fPIC", f'-DEMULATOR="{emulator.runtime()}"'], folder / STAND_INS[0]
    sources = (
        [NATIVE / "driver.cpp", NATIVE / "programs.cpp"],
        [NATIVE / "cudnn.cpp", driver],
        [NATIVE / "cublaslt.cpp", driver],
    )
    for name, inputs in zip(STAND_INS, sources, strict=True):
        compile_cpp(*flags, f"-Wl,-soname,{name}", *inputs, "-o", folder / name)


def build(folder, with_stand_ins):
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(build_library, folder)]
        if with_stand_ins:
            jobs.append(pool.submit(build_stand_ins, folder / "stand-ins"))
    for job in jobs:
        job.result()
