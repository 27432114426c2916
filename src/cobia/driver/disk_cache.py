"""Results kept between runs. Anything wrong with a file makes it a miss, never an error."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

SECTIONS = {"kernels": "compiled by NVRTC", "tuning": "winners of races"}  # Those that `cobia cache` knows.

_path = lru_cache(16)(Path)  # Each plan asks for it.
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_NAME = re.compile(r"(?P<digest>[0-9a-f]{64})(?P<temporary>\.[0-9a-f]{16}\.tmp)?")


def root() -> Path:
    if chosen := os.environ.get("COBIA_CACHE_DIR"):
        folder = chosen
    elif sys.platform == "win32":
        folder = os.path.join(os.environ.get("LOCALAPPDATA") or "~/AppData/Local", "cobia")
    elif sys.platform == "darwin":
        folder = "~/Library/Caches/cobia"
    else:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cobia")
    return _path(os.path.expanduser(folder))


def files(section: str) -> dict[Path, int]:
    """What cobia has written in a section, of any version, with the sizes. Other files are left out."""
    try:
        paths = list((root() / section).iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    found = {}
    for path in paths:
        with suppress(FileNotFoundError):  # Another process has just renamed or deleted it.
            if _is_ours(path):
                found[path] = path.stat().st_size
    return found


def _is_ours(path: Path) -> bool:
    """Other programs name files by digests too, so the header must agree."""
    name = _NAME.fullmatch(path.name)
    if not name or path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.readline(128)
    if not header:  # A process that is killed can leave an empty temporary file.
        return bool(name["temporary"])
    return bool(re.fullmatch(rb"cobia \d+ %b\n" % name["digest"].encode(), header))


class DiskCache:
    """One folder of the cache. Each file holds the version, the key's digest, a checksum and the data."""

    def __init__(self, section: str, version: int) -> None:
        self.section = section
        self.version = version

    def get(self, key: str) -> bytes | None:
        path, header = self._locate(key)
        try:
            contents = path.read_bytes()
        except OSError:
            return None
        data = contents[len(header) + _CHECKSUM_BYTES :]
        return data if contents.startswith(header + hashlib.sha256(data).digest()) else None

    def put(self, key: str, data: bytes) -> None:
        """Store `data`, unless the folder cannot be written."""
        path, header = self._locate(key)
        temporary = path.with_suffix(f".{os.urandom(8).hex()}.tmp")
        with suppress(OSError):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary.write_bytes(header + hashlib.sha256(data).digest() + data)
                os.replace(temporary, path)  # Readers see the old file or the new one, whole.
            finally:
                temporary.unlink(missing_ok=True)

    def _locate(self, key: str) -> tuple[Path, bytes]:
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
        return root() / self.section / digest, f"cobia {self.version} {digest}\n".encode()
