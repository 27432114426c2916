"""How the commands report a mistake, and print text that came from a file."""

import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the newline.


def escape_controls(text: str) -> str:
    """With the characters that would command a terminal spelled out."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: object) -> str:
    return escape_controls(" ".join(line.strip() for line in str(text).splitlines()))


def print_error(error: object) -> None:
    print(f"cobia: {one_line(error)}", file=sys.stderr)
