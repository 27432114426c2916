import pytest

from tests.capi import programs
from tests.capi.conftest import apart, built  # noqa: F401
from tests.exporting import tools


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.cobia"


@pytest.fixture
def replayed(apart):  # noqa: F811
    """Makes a list of calls from Python, and from C in each kind of memory. All must give the same bits."""

    def replay(path, *script):
        results = tools.play(path, script)
        for memory in ("host", "device", "bound"):
            tools.assert_same(apart(programs.play, path, script, memory), results)
        return results

    return replay
