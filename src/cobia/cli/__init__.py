"""The `cobia` command. A subcommand is a module with `configure` and `run`, whose slow imports are lazy."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import cobia
from cobia.cli import bench, cache, classify, export, generate, info, run
from cobia.cli.messages import one_line, print_error
from cobia.core.errors import Error

_COMMANDS = {
    "classify": classify,
    "generate": generate,
    "export": export,
    "run": run,
    "info": info,
    "cache": cache,
    "bench": bench,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe should see each line as it comes, and any file name must be printable.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        try:
            arguments = _parser().parse_args(argv)
            return int(_COMMANDS[arguments.command].run(arguments))
        finally:
            _flush()
    except BrokenPipeError:  # As in `cobia bench | head`.
        return 1
    except (Error, OSError) as error:
        print_error(error)
        return 1
    except MemoryError as error:
        print_error(f"out of memory. {error}")
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> _Parser:
    parser = _Parser(
        prog="cobia",
        description=cobia.__doc__,
        epilog="`cobia COMMAND --help` explains a command. Defaults are in brackets.",
    )
    parser.add_argument("--version", action="version", version=f"cobia {cobia.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def _flush() -> None:
    """Output that cannot be written is dropped, or Python would complain again as it exits."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
