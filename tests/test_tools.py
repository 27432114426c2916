"""The soak and the sanitizer's harness, in short forms. `make gpu-check` runs them whole."""

import re

import pytest

pytestmark = pytest.mark.emulator

SOAK = """
import sys
from tools import soak
{prelude}
sys.exit(soak.main(sys.argv[1:]))
"""
LEAK = """
import cobia as cb
kept = []

def leaky(x):
    if x.device != "cpu":
        kept.append({what})
    return x + x

soak.FAMILIES["leaky"] = soak.Family(lambda batch, length: [(batch, length, 32)], leaky)
soak.MODES = {{"eager": 1}}
"""


def test_a_short_soak_levels_off(run_python):
    families = ["--families", "softmax", "linear", "conv", "attention", "cross entropy", "dropout"]
    sizes = ["--calls", 480, "--repeats", 4, "--longest", 6, "--check", 1]
    result = run_python(SOAK.format(prelude=""), *families, *sizes, timeout=400)
    assert "120 calls agreed with the CPU" in result.stdout
    assert "Memory levels off" in result.stdout


@pytest.mark.parametrize(
    ("what", "complaint"),
    [
        ("b'x' * (1 << 20)", "host memory does not level off"),
        ("cb.empty(1 << 20, device='cuda')", "reserved memory does not level off"),
        ("cb.empty(1, device='cuda')", "15,360 bytes are still allocated"),
    ],
    ids=["host", "device", "small"],
)
def test_the_soak_sees_a_leak(what, complaint, run_python):
    code = SOAK.format(prelude=LEAK.format(what=what))
    result = run_python(code, "--families", "leaky", "--calls", 60, "--repeats", 3, check=False)
    assert result.returncode == 1
    assert complaint in result.stdout


def test_launches_with_shared_memory_are_recorded_and_repeated(run_python):
    code = "import sys; from tools import sanitize; sys.exit(sanitize.main())"
    result = run_python(code, "--tools", "none", "--workers", 1, "-k", "gru", emulate=False, timeout=400)
    summary = result.stdout.splitlines()[-1]
    assert summary.startswith("launches: clean on")
    assert re.search(r"matmul (\d+)/\1", summary)
    assert "elementwise" not in summary  # It has no shared memory.
