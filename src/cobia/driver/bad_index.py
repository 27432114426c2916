"""How a kernel reports an index that is out of range. A trap would be a sticky error for the context."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from cobia.core.device import Device
from cobia.core.errors import OutOfRangeError
from cobia.driver import api
from cobia.driver.api import check


class BadIndex:
    """Two words of pinned host memory that kernels can write: the size of the dimension, and the index.

    No index is ever checked against a size of zero, so `size` is also the flag. Testing it calls no driver.
    """

    def __init__(
        self, device: Device, context: AbstractContextManager[object], synchronize: Callable[[], None]
    ) -> None:
        """`context` makes the device current, and `synchronize` waits for its work."""
        self.size, self._index = ctypes.c_int64(), ctypes.c_int64()  # Until a kernel needs the real ones.
        self._device, self._context, self._synchronize = device, context, synchronize
        self._address = 0
        self._lock = threading.Lock()

    def address(self) -> int:
        """Where kernels write. The memory is never freed, so graphs may keep pointing at it."""
        with self._lock:
            if not self._address:
                driver = api.load()
                with self._context, api.relaxed_capture_mode():
                    host = int(check(driver.cuMemHostAlloc(16, driver.CU_MEMHOSTALLOC_DEVICEMAP)))
                    address = int(check(driver.cuMemHostGetDevicePointer(host, 0)))
                ctypes.memset(host, 0, 16)
                self.size, self._index = (ctypes.c_int64.from_address(host + at) for at in (0, 8))
                self._address = address  # Last, or after Ctrl-C kernels would report to no one.
            return self._address

    def raise_if_set(self) -> None:
        if not self.size:
            return
        self._synchronize()  # Kernels that are still running would set it again.
        with self._lock:
            size, index, self.size.value = self.size.value, self._index.value, 0
        if size:  # Else another thread has raised it.
            raise OutOfRangeError(
                f"index {index} is out of range for a dimension of size {size}. An earlier call on "
                f"{self._device} was given it, and skipped it"
            )
