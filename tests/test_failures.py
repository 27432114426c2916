"""After Ctrl-C or a lack of memory, at any point, the next call works and every cache file is whole."""

import signal

import pytest

from tests.conftest import REAL_GPU
from tests.failures import SCENARIOS

MAIN = "import sys; from tests import failures; failures.main(*sys.argv[1:])"


def counts(run_python, *arguments):
    result = run_python(MAIN, *arguments, timeout=500)
    assert "Exception ignored" not in result.stderr, result.stderr  # As from a half-made object's finalizer.
    return {name: int(count) for name, count in map(str.split, result.stdout.splitlines())}


def test_the_next_call_works_after_ctrl_c(run_python):
    """A real GPU adds the libraries' code, and its races are so slow that a sample must do."""
    hits = counts(run_python, "interrupt", 11 if REAL_GPU else 1, *SCENARIOS)
    assert list(hits) == list(SCENARIOS)
    assert all(hits.values()), hits


def test_the_next_call_works_after_memory_runs_out(run_python):
    names = ["planning", "gradients", "compiling", "drawing", "repeating", "allocating"] + ["racing"] * (
        not REAL_GPU
    )
    requests = counts(run_python, "starve", 1, *names)
    assert list(requests) == names
    assert all(requests.values()), requests


@pytest.mark.parametrize("moment", ["half written", "before the rename"])
def test_a_process_killed_in_a_cache_write_leaves_the_old_entry(moment, run_python, tmp_path):
    start = """
        import os, pathlib, signal, sys
        from cobia.driver.disk_cache import DiskCache
        cache = DiskCache("section", 1)
    """
    die = """
        cache.put("key", b"old")
        write = pathlib.Path.write_bytes

        def write_and_die(path, data):
            write(path, data[: len(data) // 2] if sys.argv[1] == "half written" else data)
            os.kill(os.getpid(), signal.SIGKILL)

        pathlib.Path.write_bytes = write_and_die
        cache.put("key", b"new" * 1000)
    """
    go_on = """
        assert cache.get("key") == b"old"
        cache.put("key", b"newer")
        assert cache.get("key") == b"newer"
    """
    settings = {"env": {"COBIA_CACHE_DIR": tmp_path}, "emulate": False}
    assert run_python(start + die, moment, check=False, **settings).returncode == -signal.SIGKILL
    run_python(start + go_on, **settings)
