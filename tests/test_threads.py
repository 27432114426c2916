"""Jobs in the background, also when Python is shutting down."""

import threading
from functools import partial

import pytest

from cobia.core.threads import in_background


def test_jobs_run_beside_the_block_and_keep_their_order():
    barrier = threading.Barrier(3, timeout=30)

    def job(number):
        barrier.wait()
        return number

    with in_background([partial(job, 1), partial(job, 2)], 2) as results:
        barrier.wait()
    assert results == [1, 2]


def test_no_job_starts_after_a_failure():
    done = []
    with pytest.raises(IndexError, match="pop"), in_background([[].pop, partial(done.append, 1)], 1):
        pass
    assert done == []


def test_with_no_thread_to_be_had_the_caller_does_the_work(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with in_background([threading.get_ident] * 2, 2) as results:
        pass
    assert results == [threading.get_ident()] * 2


def test_a_thread_that_outlives_the_main_one_can_compile_and_tune(run_python):
    code = """
        import threading
        import cobia as cb

        def serve():
            threading.main_thread().join()
            x = cb.ones((4, 64), device="cuda")
            with cb.options(tune=True):
                print(cb.compile(lambda x: cb.sum(cb.softmax(x, -1)))(x).item())

        threading.Thread(target=serve).start()
    """
    result = run_python(code)
    assert result.stdout.strip() == "4.0", result.stderr
