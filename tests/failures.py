"""Calls that are cut short at point after point, by Ctrl-C or by a lack of memory, and must then work.

Run these in a process of their own: each interrupt may lose a block of memory, which other tests would count.
"""

import contextlib
import gc
import hashlib
import inspect
import itertools
import os
import shutil
import sys
import tempfile
import threading
from unittest import mock

import numpy as np

import cobia as cb
from cobia.core import dispatch
from cobia.core.adapter import external_allocator
from cobia.core.errors import OutOfMemoryError
from cobia.core.interceptor import current_interceptor
from cobia.core.options import current_options
from cobia.core.recording import current_recording
from cobia.cuda.tuning import winners
from cobia.driver import allocator, api, disk_cache, kernel, nvrtc
from cobia.driver.context import get_context
from cobia.driver.streams import current_stream

PACKAGE = os.path.dirname(cb.__file__)
# These keep no state, so an interrupt in them is one in their caller.
PURE = ("ops/", "compiler/passes/", "compiler/graph", "core/trees", "core/layout", "core/dtypes")
STATEFUL = ("ops/random", "compiler/passes/constants")


def whole_numbers(*shape, device="cuda"):
    return cb.asarray(np.random.default_rng(shape).integers(-2, 3, shape), cb.float32, device)


# Scenarios. Each gives a function that knows its right result, with whatever state its calls share.


def checked(function, *shapes, wrap=lambda function: function, **options):
    expected = [each.tolist() for each in function(*(whole_numbers(*s, device="cpu") for s in shapes))]
    operands, wrapped = [whole_numbers(*shape) for shape in shapes], wrap(function)

    def call():
        with cb.options(**options) if options else contextlib.nullcontext():
            results = wrapped(*operands)
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result.numpy(), wanted, atol=1e-3)

    return call


def planning():
    return checked(
        lambda x, w: [cb.conv1d(x, w), cb.index_select(x, 1, cb.argmax(w, 2)[0])], (2, 4, 8), (4, 4, 3)
    )


def racing():
    shutil.rmtree(disk_cache.root() / "tuning", ignore_errors=True)
    return checked(lambda a, b: [cb.linear(a, b)], (2, 16), (8, 16), tune=True)


def gradients():
    def function(x, w):
        y, pullback = cb.vjp(lambda x, w: cb.relu(x @ w), x, w)
        return pullback(y)

    return checked(function, (4, 4), (4, 4))


def compiling():
    weights = {device: whole_numbers(4, device=device) for device in ("cpu", "cuda")}

    def function(x):
        y = cb.relu(x + weights[x.device] * 2)
        return y, y - cb.amax(y, 1, keepdim=True)

    def many_times(function):
        """With all results alive, so that graphs are captured, dropped and given fixed places."""
        compiled = cb.compile(function, freeze=True)

        def call(x):
            return [compiled(x) for _ in range(6)][-1]

        return call

    return checked(function, (4, 4), wrap=many_times, tune=False)


def drawing():
    def call():
        assert set(cb.dropout(cb.ones(64, device="cuda"), 0.5).tolist()) == {0, 2}

    return call


def repeating():
    """Until its calls are replayed."""

    def function(x, y):
        for _ in range(3):
            joined = cb.cat([x, y]).mul_(2)
        return [joined]

    return checked(function, (4,), (4,))


def allocating():
    def call():
        x = whole_numbers(300)
        with cb.cuda.Stream():
            copies = [x.clone() for _ in range(2)]
        wanted = x.tolist()
        del x
        cb.cuda.empty_cache()
        assert [(each + 0).tolist() for each in copies] == [wanted] * 2

    # A `with` block of the caller's own may be left before it can restore the stream.
    return lambda: with_the_stream_restored(call)


def with_the_stream_restored(call):
    context = get_context(0)
    stream = current_stream(context)
    try:
        call()
    finally:
        context.local.stream = stream


def building_a_kernel():
    source = nvrtc.Source("empty", 'extern "C" __global__ void empty() {}', ())
    for path in (disk_cache.root() / "kernels").glob("*"):
        if b"empty" in path.read_bytes():
            path.unlink()

    def call():
        assert nvrtc.cubin(source, "sm_80").startswith(b"\x7fELF")

    return call


SCENARIOS = {
    each.__name__: each
    for each in (planning, racing, gradients, compiling, drawing, repeating, allocating, building_a_kernel)
}


def start_cold(scenario):
    dispatch.clear_plans()
    winners._memory.clear()
    return scenario()


def assert_recovers(call):
    """While the caller still holds the exception, as a notebook does. Its frames are then not finalised."""
    assert [each.value for each in (current_interceptor, external_allocator, current_recording)] == [None] * 3
    call()
    cb.cuda.synchronize()
    done = []  # No lock may have stayed with this thread.
    other = threading.Thread(target=lambda: done.append((call(), cb.cuda.synchronize())), daemon=True)
    other.start()
    other.join(60)
    assert done, "another thread's call failed or hangs"
    for path in disk_cache.root().glob("*/*"):
        header, _, rest = path.read_bytes().partition(b"\n")
        assert header.endswith(path.name.encode()), f"{path} is a draft"
        assert rest[:32] == hashlib.sha256(rest[32:]).digest(), f"{path} is half written"


# Ctrl-C.


def point_of(frame, event):
    """Python handles a signal as a function starts and as a built-in one returns. None if it is not ours."""
    # To raise as a generator is entered would skip its handlers, which a signal does not.
    if event != "c_return" and (event != "call" or frame.f_code.co_flags & inspect.CO_GENERATOR):
        return None
    inner, place = frame, ()
    while frame and frame.f_code.co_filename == contextlib.__file__:
        frame = frame.f_back
        place = frame.f_code, frame.f_lasti
    path = frame.f_code.co_filename if frame else ""
    if not path.startswith(PACKAGE) or frame.f_code.co_name == "__del__":  # Python drops a finalizer's.
        return None
    name = path[len(PACKAGE) + 1 :]
    if name.startswith(PURE) and not name.startswith(STATEFUL):
        return None
    return name, frame.f_lineno, inner.f_code.co_name, inner.f_lasti, place


def watching(call, visit):
    sys.setprofile(lambda frame, event, _: (point := point_of(frame, event)) and visit(point))
    try:
        call()
    finally:
        sys.setprofile(None)


def interrupt_everywhere(name, step, seen):
    """Interrupt a scenario at every `step`th point that is not yet `seen`. Returns how many it hit."""
    scenario, points, hits = SCENARIOS[name], {}, 0
    start_cold(scenario)()
    watching(start_cold(scenario), points.setdefault)
    targets = [point for point in points if point not in seen]
    seen.update(points)
    gc.freeze()
    for target in targets[::step]:

        def interrupt(point, target=target):
            if point == target:
                raise KeyboardInterrupt

        call, options = start_cold(scenario), current_options.value
        try:
            watching(call, interrupt)
        except KeyboardInterrupt as error:
            hits += 1
            error.add_note(f"interrupted at {target[:4]}")
            assert_recovers(call)
        # Now the frames are gone, and whatever they had left undone has run.
        assert current_interceptor.value is None, target
        assert current_options.value == options, target
    return hits


# A lack of memory.


@contextlib.contextmanager
def memory_ends_after(count):
    """All that takes device memory fails after `count` requests. Gives a list of those that were refused."""
    driver, requests, refused = api.load(), itertools.count(), []
    status = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY

    def failing(owner, name, fail):
        real = getattr(owner, name)

        def request(*args):
            if next(requests) < count:
                return real(*args)
            refused.append(name)
            return fail()

        return mock.patch.object(owner, name, request)

    def no_memory():
        raise OutOfMemoryError("cannot allocate 1 byte")

    backend = dispatch.backend_for(get_context(0).device)
    with contextlib.ExitStack() as patches:
        for owner in (allocator.allocator_for(get_context(0)), backend):
            patches.enter_context(failing(owner, "allocate", no_memory))
        for name in ("cuModuleLoadData", "cuGraphInstantiate"):
            patches.enter_context(failing(driver, name, lambda: (status, None)))
        yield refused


def starve_everywhere(name):
    """Let memory end at each request of a scenario in turn. Returns how many there were."""
    for count in itertools.count():
        call = start_cold(SCENARIOS[name])
        kernel._kernels.clear()
        try:
            with memory_ends_after(count) as refused:
                call()
        except MemoryError as error:
            assert isinstance(error, cb.Error)
            assert_recovers(call)
        else:
            assert_recovers(call)
        if not refused:
            return count


def main(how, step, *names):
    """Prints each scenario's name, and how many times it was cut short."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["COBIA_CACHE_DIR"], seen = folder, set()
        cb.ones(1, device="cuda")
        for name in names:
            count = (
                starve_everywhere(name) if how == "starve" else interrupt_everywhere(name, int(step), seen)
            )
            print(name, count, flush=True)
