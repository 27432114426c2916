"""Show or clear the compiled kernels and the winners of races that are kept on disk."""

from __future__ import annotations

import argparse
from collections.abc import Collection

from cobia.driver import disk_cache


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=["show", "clear"], default="show", help="what to do (%(default)s)"
    )
    parser.add_argument(
        "section", nargs="?", choices=list(disk_cache.SECTIONS), help="just this cache (both)"
    )
    parser.epilog = (
        "Clearing deletes only files that cobia wrote, and is safe while other processes run. "
        "COBIA_CACHE_DIR moves the folder. Downloaded models are not in it: `hf cache` manages those."
    )


def run(arguments: argparse.Namespace) -> int:
    sections = [arguments.section] if arguments.section else disk_cache.SECTIONS
    files = {section: disk_cache.files(section) for section in sections}
    if clears := arguments.action == "clear":  # Before any printing, which a closed pipe would cut short.
        for found in files.values():
            for path in found:
                path.unlink(missing_ok=True)
    print(disk_cache.root().absolute())
    for section, found in files.items():
        state = "deleted" if clears else disk_cache.SECTIONS[section]
        print(f"  {section:<8}{_amount(found.values())}  {state}")
    return 0


def _amount(sizes: Collection[int]) -> str:
    total = sum(sizes)
    size = f"{total / 2**20:.1f} MiB" if total >= 2**20 else f"{total / 2**10:.1f} KiB"
    return f"{len(sizes):>7,} {'file ' if len(sizes) == 1 else 'files'} {size:>11}"
