"""A row program as CUDA source, in the terms of row_program.cu."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

from cobia.cuda.ops.program import indented, statements, unrounded_result
from cobia.ops.program import Program
from cobia.ops.row_program import COLUMN_SUM, REDUCTIONS, ROW_REDUCTIONS, nodes_of, stages_of


@lru_cache(maxsize=1024)
def source_of(
    program: Program, by_column: tuple[bool, ...], staged: tuple[bool, ...], resident: bool, approximate: bool
) -> str:
    """Of each operand: whether it varies along a row, and is staged. Column sums must be results."""
    nodes, stages = program.nodes, stages_of(program)
    outputs = list(enumerate(program.results, len(by_column) - len(program.results)))
    column_sums, reductions = nodes_of(program, {COLUMN_SUM}), nodes_of(program, ROW_REDUCTIONS)
    stored = [(operand, result) for operand, result in outputs if result not in column_sums]

    direct, waiting = list[str](), list[str]()
    for i in nodes_of(program, {"input"}):
        line = f"const Input<{nodes[i].text}, {nodes[i].dtype}> in{i}(row);"
        (waiting if staged[int(nodes[i].text)] else direct).append(line)
    row = [*direct, *["team.wait_for_stage();"] * bool(waiting), *waiting]
    row += [f"Reduction<{i}, folds::{nodes[i].function}, {nodes[i].dtype}> r{i};" for i in reductions]
    # The compiler would not see that two passes compute the same exponential, which may be inline PTX.
    kept = dict.fromkeys(nodes_of(program, {"exp"} if resident else ()), False)
    row += [f"Pack<{nodes[index].dtype}, WIDTH> kept{index};" for index in kept]
    for stage in range(max(stages) + 1):
        finished = [index for index in reductions if stages[index] == stage + 1]
        sums = finished + [index for index in column_sums if stages[index] == stage]
        stores = [(operand, i) for operand, i in stored if by_column[operand] and stages[i] == stage]
        if sums or stores:
            row += [
                "row.for_each_batch([&](const Batch& batch) {",
                *_pass(program, "batch", sums, stores, kept, approximate),
                "});",
            ]
        if finished:
            row.append(f"all_reduce({', '.join(f'r{index}' for index in finished)});")
    if stores := [(operand, result) for operand, result in stored if not by_column[operand]]:
        row += ["{", *_pass(program, "row", [], stores, kept, approximate), "}"]

    body = [f"ColumnSum<{nodes[index].dtype}> r{index};" for index in column_sums]
    body += ["team.for_each_row([&](const Row& row) {", *indented(row), "});"]
    body += [f"team.store<{operand}>(r{result});" for operand, result in outputs if result in column_sums]
    return "\n".join(["INLINE void program(const Team& team) {", *indented(body), "}\n"])


def _pass(
    program: Program,
    batch: str,
    sums: Sequence[int],
    stores: Sequence[tuple[int, int]],
    kept: dict[int, bool],
    approximate: bool,
) -> Iterator[str]:
    """Computes the terms of these reductions, and the results that go to these operands.

    `kept` has the nodes that are computed only once, and notes whether they have been.
    """
    nodes = program.nodes
    needed = {nodes[index].args[0] for index in sums} | {result for _, result in stores}
    for index in reversed(range(len(nodes))):
        if index in needed and nodes[index].function not in REDUCTIONS and not kept.get(index):
            needed.update(nodes[index].args)
    before, body, after, leaves = [], [], [], {}
    for index in sorted(needed):
        if nodes[index].function == "input":
            before.append(f"const auto x{index} = in{index}.of({batch});")
            leaves[index] = f"x{index}[i]"
        elif nodes[index].function in REDUCTIONS:
            leaves[index] = f"r{index}[i]"
        elif kept.get(index):
            leaves[index] = f"kept{index}[i]"
    body += statements(program, sorted(needed), leaves, "row.operands", approximate=approximate)
    for index in sorted(kept.keys() & needed - leaves.keys()):
        body.append(f"kept{index}[i] = v{index};")
        kept[index] = True
    for index in sums:
        before.append(f"Pack<{nodes[index].dtype}, WIDTH> terms{index};")
        body.append(f"terms{index}[i] = v{nodes[index].args[0]};")
        after.append(f"r{index}.add({batch}, terms{index});")
    for operand, result in stores:
        before.append(f"Pack<Wide<{nodes[result].dtype}>, WIDTH> out{operand};")
        body.append(f"out{operand}[i] = v{unrounded_result(program, result)};")
        after.append(f"{batch}.store<{operand}, {nodes[result].dtype}>(out{operand});")
    loop = ["#pragma unroll", "for (int i = 0; i < WIDTH; ++i) {", *indented(body), "}"]
    return indented([*before, *loop, *after])
