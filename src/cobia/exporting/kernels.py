"""Kernels in a file: their code as it is stored, and as it is loaded on this GPU or on another."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from cobia.core.errors import ArgumentError, CudaError, UnsupportedError
from cobia.cuda.plan.commands import KernelLaunch
from cobia.driver import nvrtc
from cobia.driver.context import Context
from cobia.driver.kernel import COOPERATIVE, Kernel
from cobia.driver.nvrtc import Source
from cobia.exporting.container import Arrays
from cobia.exporting.manifest import Launch, Module, Versions

_ONLY_ON_ITS_ARCH = re.compile(rb"\b(wgmma|setmaxnreg)\.")


def portable_ptx(source: Source, arch: str) -> bytes | None:
    """For later GPUs. None if it has instructions that those lack.

    It is compiled for the very architecture that its launch was planned for, since that may select its code.
    """
    ptx = nvrtc.cubin(source, arch.replace("sm_", "compute_"))
    if _ONLY_ON_ITS_ARCH.search(ptx):
        return None
    ptx = re.sub(rb"(?m)^(\.target sm_\d+)a$", rb"\1", ptx)
    return re.sub(rb"(?m)[ \t]*//.*|^\s+", b"", ptx)


@dataclass(frozen=True)
class LoadedLaunch(KernelLaunch):
    """It has a kernel in place of a source."""

    function: Kernel | None = None

    def kernel_on(self, context: Context) -> Kernel:
        assert self.function is not None
        return self.function


def load_module(module: Module, arrays: Arrays, versions: Versions, context: Context) -> Kernel:
    arch, here = versions.arch, context.capability
    made_for = divmod(int(arch[3:].removesuffix("a")), 10)
    is_compatible = here == made_for if arch.endswith("a") else here[0] == made_for[0] and here >= made_for
    code = module.cubin if is_compatible else module.ptx if here > made_for else None
    if code is None:
        why = "is older" if here < made_for else f"lacks instructions that the kernel {module.kernel} has"
        raise _other_gpu(versions, context, f"it {why}")
    with _naming_both_gpus(versions, context):
        return Kernel(context, module.kernel, arrays(code).tobytes())


def load_launch(stored: Launch, kernel: Kernel, versions: Versions) -> LoadedLaunch:
    context, blocks = kernel.context, prod(stored.grid)
    if COOPERATIVE in stored.attributes and context.sm_count < min(blocks, versions.sms):
        raise _other_gpu(versions, context, f"the kernel {kernel.name} needs all its blocks to be resident")
    launch = LoadedLaunch(kernel.name, "", *stored[1:], function=kernel)
    with _naming_both_gpus(versions, context):
        launch.loaded(context.device)
    return launch


@contextmanager
def _naming_both_gpus(versions: Versions, context: Context) -> Iterator[None]:
    """On another kind of GPU, a kernel may not load, or may want more shared memory than there is."""
    try:
        yield
    except (CudaError, ArgumentError) as error:
        if versions.is_like(context):
            raise
        raise _other_gpu(versions, context, str(error)) from error


def _other_gpu(versions: Versions, context: Context, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"the program was exported on {versions.arch} with {versions.sms} SMs, and this GPU ({context.arch} "
        f"with {context.sm_count}) cannot run it: {reason}. Export it on such a GPU"
    )
