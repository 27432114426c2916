"""Write the table of ops in docs/onnx.md from the importer's rules."""

import re
from collections import defaultdict
from pathlib import Path

import onnx

from cobia.onnx.functions import ops_with_bodies
from cobia.onnx.lowerings import RULES

VERSION = "1.24"  # Of the `onnx` package, whose newer releases define more ops.
PAGE = Path(__file__).parents[1] / "docs" / "onnx.md"


def table() -> str:
    rows = defaultdict(list)
    for op, rule in sorted(RULES.items()):
        domain, _, name = op.rpartition(".")
        rows[
            f"`{domain}`" if domain else "[Between segments](#segments)" if rule.is_eager else "Compiled"
        ].append(name)
    rows = {title: rows[title] for title in sorted(rows, key=lambda title: -len(rows[title]))}
    rows["Compiled"] = sorted([*rows["Compiled"], "Constant"])
    rows["Expanded by `onnx`"] = sorted(ops_with_bodies())
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    rows["Refused"] = sorted(standard - {*RULES, *ops_with_bodies(), "Constant"})
    lines = [f"| {title} | {', '.join(names)} |\n" for title, names in rows.items()]
    return "".join(["| Ops | Names |\n| --- | --- |\n", *lines])


if __name__ == "__main__":
    PAGE.write_text(
        re.sub(r"^\| Ops \|.*?\n(?=\n|\Z)", table(), PAGE.read_text(), flags=re.MULTILINE | re.DOTALL)
    )
