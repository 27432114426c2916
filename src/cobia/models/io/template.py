"""Running a checkpoint's chat template, within limits.

Jinja's sandbox bounds what a template can reach, but not its time or memory. Only a process does that.
"""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from cobia.core.errors import ArgumentError, ArgumentTypeError, FileFormatError, LibraryError
from cobia.models.io import template_worker
from cobia.models.io.extras import require

MAX_LENGTH = 256 << 10
MAX_SECONDS = 5.0

# Workers that wait for a request. By process id, since a fork must not talk to its parent's.
_idle: defaultdict[int, list[subprocess.Popen[bytes]]] = defaultdict(list)


class Template:
    def __init__(self, source: str, names: Mapping[str, str], owner: object) -> None:
        require("jinja2")
        self._source, self._names, self._title = source, names, f"the chat template of {owner}"
        if len(source) + sum(map(len, names.values())) > MAX_LENGTH:
            raise FileFormatError(f"{self._title} is too long: the limit is {MAX_LENGTH:,} characters")

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            longest = (1 << 20) + 4 * len(json.dumps(variables, default=as_data))
            request = json.dumps([self._source, {**self._names, **variables}, longest], default=as_data)
        except (TypeError, ValueError, RecursionError) as error:
            raise ArgumentTypeError(f"a chat must hold plain data, as JSON does: {error}") from error
        # A frozen or embedded program has no interpreter to start.
        alone = getattr(sys, "frozen", False) or not sys.executable
        outcome, text = template_worker.answer(request) if alone else _ask_worker(request)
        if outcome == "invalid":
            raise FileFormatError(f"{self._title} is not valid: {text}")
        if outcome == "failed":
            raise ArgumentError(f"{self._title} failed: {text}")
        return text


def as_data(value: Any) -> Any:
    """What a template sees of an object that JSON has no form for."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    # A record, such as a client library's tool call, is read by its fields. Anything else is text.
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if hasattr(value, "__dict__") and not any("__str__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return {name: field for name, field in vars(value).items() if not name.startswith("_")}
    return str(value)


def _ask_worker(request: str) -> tuple[str, str]:
    worker, began, reply = _take_worker(), time.monotonic(), b""
    assert worker.stdin and worker.stdout
    try:
        with suppress(OSError):  # It has ended, and there will be no reply.
            worker.stdin.write(f"{request}\n".encode())
            worker.stdin.flush()
            reply = worker.stdout.readline()
    finally:
        # After Ctrl-C, a late reply would pass for the answer to the next request.
        if answered := reply.endswith(b"\n"):
            _idle[os.getpid()].append(worker)
        else:
            _stop(worker)
    if answered:
        outcome, text = json.loads(reply)
        return outcome, text
    if time.monotonic() - began >= MAX_SECONDS:
        return "failed", f"it ran for more than {MAX_SECONDS:g} s"
    return "failed", f"its process, {sys.executable}, ended with status {worker.returncode}"


def _take_worker() -> subprocess.Popen[bytes]:
    """One that no other thread has: a list's `pop` is atomic."""
    with suppress(IndexError):
        while (worker := _idle[os.getpid()].pop()).poll() is not None:
            _stop(worker)
        return worker
    command = [sys.executable, "-P", template_worker.__file__, str(MAX_SECONDS), *map(str, sys.path)]
    pipe = subprocess.PIPE
    try:
        # In a session of its own, a terminal's Ctrl-C does not reach it. It ends when its stdin closes.
        return subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, start_new_session=True
        )
    except OSError as error:
        raise LibraryError(f"cannot start {sys.executable} to run a chat template: {error}") from error


def _stop(worker: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), worker:  # Leaving the block closes the pipes, and waits.
        worker.kill()


@atexit.register
def stop_workers() -> None:
    for worker in _idle.pop(os.getpid(), ()):
        _stop(worker)
