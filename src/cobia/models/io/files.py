"""Reading a checkpoint's files, with errors that name the file and the cause."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from cobia.core.errors import FileFormatError

MAX_TEXT_BYTES = 32 << 20  # Far above any real config, index or header, and still quick to parse.

_FORMATS = {
    "safetensors": (
        rb".{4}\0{4}\{",
        "a safetensors file, with weights and no graph. `cb.models.load_weights` reads it",
    ),
    "onnx": (
        rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a]",
        "an ONNX model. `cb.onnx.load` and `cobia run` read it",
    ),
    "pickle": (
        rb"PK\x03\x04|\x80[\x02-\x05]",
        "a pickle or a zip archive, as `torch.save` writes. It can run code, so cobia never reads it. "
        "`torch.load` does; then save its tensors with `cb.models.save_weights`, or export the model to ONNX",
    ),
}


def read_start(path: Path, count: int) -> bytes:
    """The first bytes of a file, once it is known to be more than a placeholder."""
    try:
        with path.open("rb") as file:
            start = file.read(count)
    except OSError as error:
        raise FileFormatError(f"cannot read {path}: {error.strerror}") from error
    if start.startswith(b"version https://git-lfs"):
        raise FileFormatError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")
    return start


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    data = read_start(path, limit + 1)
    if len(data) > limit:
        raise FileFormatError(f"{path} is over {limit >> 20} MiB, too large for a file of its kind")
    try:
        return data.decode(json.detect_encoding(data))  # As `json.loads` decodes bytes. It drops a BOM.
    except UnicodeDecodeError as error:
        raise FileFormatError(
            f"{path} is not valid {error.encoding.upper()} near byte {error.start}; save it as UTF-8"
        ) from error


def why_absent(path: str | os.PathLike[str]) -> str:
    """A link that leads nowhere still shows in a listing, so "does not exist" would mislead."""
    if os.path.islink(path):
        return f"{path} is a link to {os.readlink(path)}, which does not exist"
    return f"{path} does not exist"


def describe_format(start: bytes, expected: str) -> str | None:
    """What a model's file is and what reads it, if its first bytes show another format than `expected`."""
    found = next(
        (name for name, (magic, _) in _FORMATS.items() if re.match(magic, start, re.DOTALL)), expected
    )
    return None if found == expected else _FORMATS[found][1]
