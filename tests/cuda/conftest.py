import math
from functools import partial

import pytest

from cobia.core import dispatch
from cobia.cuda.tuning import budget, race, winners
from tests.cuda import tools


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Gives the test an empty cache folder. Calling it forgets all but the disk, as a new process would."""

    def forget():
        dispatch.clear_plans()
        winners._memory.clear()

    monkeypatch.setenv("COBIA_CACHE_DIR", str(tmp_path))
    for limit in ("BUILD_SECONDS", "RACE_SECONDS"):  # Or on a crowded machine no winner might be stored.
        monkeypatch.setattr(budget, limit, math.inf)
    forget()
    yield forget
    forget()


@pytest.fixture
def enter(monkeypatch):
    return partial(tools.enter, monkeypatch)


@pytest.fixture
def races(monkeypatch):
    """The problems that have been raced."""
    problems, run = [], race.run

    def recording(entries, problem, *args, **kwargs):
        problems.append(problem)
        run(entries, problem, *args, **kwargs)

    monkeypatch.setattr(race, "run", recording)
    return problems
